"""The kinds of speculative decoding that the lab can run, with their drafts."""

import json
from enum import Enum
from pathlib import Path

from kvwatch.core.messages import InputError
from kvwatch.lab.models import WITH_STATE, Model

_ONE_EAGLE_LAYER = {
    "architectures": ["LlamaForCausalLMEagle"],
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
}
_ONE_EAGLE3_LAYER = _ONE_EAGLE_LAYER | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "draft_vocab_size": None,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0]},
}


class Speculation(str, Enum):
    # Its draft guesses that the last token comes again.
    EAGLE = "eagle"
    EAGLE_ON_DECODE = "eagle-on-decode"
    # Its draft is random. Only this one runs under DP attention.
    EAGLE3 = "eagle3"
    # The model is its own draft.
    STANDALONE = "standalone"
    # The model's own extra layer drafts.
    MTP = "mtp"
    # Drafts are trees, looked up in what the engine has seen.
    NGRAM = "ngram"

    def check(self, model: Model, *, single_node: bool) -> None:
        if self is Speculation.EAGLE_ON_DECODE and single_node:
            raise InputError("a single node has no decode role: use --speculation eagle")
        if self is Speculation.MTP and model is not Model.TINY_MTP:
            raise InputError("only one model has a layer for MTP: add --model tiny-mtp")
        if model is Model.TINY_MLA or model in WITH_STATE:
            raise InputError(f"the lab has no draft for the model {model.value}")
        if self is Speculation.STANDALONE and not single_node:
            raise InputError("SGLang has no standalone draft in prefill/decode: add --single-node")

    def options(self, role: str, target: dict[str, object], folder: Path) -> dict[str, object]:
        """The engine's options, to go with the `target` model's."""
        if self is Speculation.EAGLE_ON_DECODE and role == "prefill":
            return {}
        options: dict[str, object] = {"num-steps": 2, "eagle-topk": 1, "num-draft-tokens": 3}
        if self is Speculation.NGRAM:
            options = {"algorithm": "NGRAM", "num-draft-tokens": 4, "ngram-max-bfs-breadth": 2}
        elif self is Speculation.MTP:
            options |= {"algorithm": "NEXTN", "draft-model-path": target["model-path"]}
        elif self is Speculation.STANDALONE:
            options |= {"algorithm": "STANDALONE", "draft-model-path": target["model-path"]}
        else:
            config = json.loads(Path(str(target["model-path"]), "config.json").read_bytes())
            draft = folder / f"draft-{role}"
            draft.mkdir(exist_ok=True)
            is_third = self is Speculation.EAGLE3
            config |= _ONE_EAGLE3_LAYER if is_third else _ONE_EAGLE_LAYER
            (draft / "config.json").write_text(json.dumps(config))
            options |= {"algorithm": "EAGLE3" if is_third else "EAGLE", "draft-model-path": draft}
            options["draft-load-format"] = "dummy"
        return {f"speculative-{name}": value for name, value in options.items()}
