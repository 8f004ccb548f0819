"""The lab's models: a small real one, its first layers, and tiny ones with random weights."""

import json
from enum import Enum
from pathlib import Path

_TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TINY_MLA = _TINY | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "hidden_size": 128,
    "intermediate_size": 256,
    # No layer has experts.
    "first_k_dense_replace": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_layer_freq": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_scaling": {
        "type": "yarn",
        "factor": 2,
        "original_max_position_embeddings": 4096,
        "mscale": 1,
        "mscale_all_dim": 1,
    },
}
_TINY_DSA = _TINY_MLA | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v3",
    "q_lora_rank": 64,
    "index_head_dim": 128,
    "index_n_heads": 2,
    "index_topk": 24,
}
_TINY_QWEN = _TINY | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_TINY_MTP = _TINY_QWEN | {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2"}
_TINY_WINDOW = _TINY_QWEN | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 64,
    "query_pre_attn_scalar": 16,
}
_TINY_RECURRENT = _TINY_QWEN | {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "layer_types": ["conv", "full_attention"],
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": False,
}


class Model(str, Enum):
    SMOL = "smol"
    # Six times as fast. It talks nonsense, which still depends on every page that it reads.
    SHALLOW = "shallow"
    # Their weights are random, and the same at every start.
    TINY = "tiny"
    TINY_MLA = "tiny-mla"
    # The same with a sparse index, which needs a page size of 64.
    TINY_DSA = "tiny-dsa"
    # SGLang has DP attention for this one.
    TINY_QWEN = "tiny-qwen"
    # It has a layer that predicts the token after the next.
    TINY_MTP = "tiny-mtp"
    # One of their two layers has a sliding window, or recurrent state.
    TINY_WINDOW = "tiny-window"
    TINY_RECURRENT = "tiny-recurrent"


_CONFIGS = {
    Model.TINY: _TINY,
    Model.TINY_MLA: _TINY_MLA,
    Model.TINY_DSA: _TINY_DSA,
    Model.TINY_QWEN: _TINY_QWEN,
    Model.TINY_MTP: _TINY_MTP,
    Model.TINY_WINDOW: _TINY_WINDOW,
    Model.TINY_RECURRENT: _TINY_RECURRENT,
}
WITH_STATE = (Model.TINY_DSA, Model.TINY_WINDOW, Model.TINY_RECURRENT)
# Their weights are large enough for an answer to depend on all that it reads.
LIVELY = (Model.TINY_QWEN, Model.TINY_MTP, *WITH_STATE)


def options(model: Model, smol: Path, folder: Path) -> dict[str, object]:
    """The engine's options for `model`. `smol` is the real model's folder."""
    if model is Model.SMOL:
        return {"model-path": smol}
    if model is Model.SHALLOW:
        layers = json.dumps({"num_hidden_layers": 3})
        return {"model-path": smol, "json-model-override-args": layers, "dtype": "float32"}
    path = folder / model.value
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(_CONFIGS[model]))
    found: dict[str, object] = {"model-path": path, "tokenizer-path": smol, "load-format": "dummy"}
    if model is Model.TINY_RECURRENT:
        found["max-mamba-cache-size"] = 48
    if model is Model.TINY_DSA:
        found["attention-backend"] = "torch_native"
    return found | ({"dtype": "float32"} if model in LIVELY else {})
