"""The lab's models: a small real one, its first layers, and two tiny ones with random weights."""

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


class Model(str, Enum):
    SMOL = "smol"
    # Six times as fast. It talks nonsense, which still depends on every page that it reads.
    SHALLOW = "shallow"
    # Their weights are random, and the same at every start.
    TINY = "tiny"
    TINY_MLA = "tiny-mla"


def options(model: Model, smol: Path, folder: Path) -> dict[str, object]:
    """The engine's options for `model`. `smol` is the real model's folder."""
    if model is Model.SMOL:
        return {"model-path": smol}
    if model is Model.SHALLOW:
        layers = json.dumps({"num_hidden_layers": 3})
        return {"model-path": smol, "json-model-override-args": layers, "dtype": "float32"}
    path = folder / model.value
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(_TINY if model is Model.TINY else _TINY_MLA))
    return {"model-path": path, "tokenizer-path": smol, "load-format": "dummy"}
