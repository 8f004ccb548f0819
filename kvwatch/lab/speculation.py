"""The kinds of speculative decoding that the lab can run, with their drafts."""

import json
from enum import Enum
from pathlib import Path

from kvwatch.core.messages import InputError
from kvwatch.lab.models import Model

_SGLANG = "1.0.1"
_ONE_EAGLE_LAYER = {
    "architectures": ["LlamaForCausalLMEagle"],
    "num_hidden_layers": 1,
    "tie_word_embeddings": False,
}


class Speculation(str, Enum):
    # Its draft guesses that the last token comes again.
    EAGLE = "eagle"
    EAGLE_ON_DECODE = "eagle-on-decode"
    # The model is its own draft.
    STANDALONE = "standalone"

    def check(self, sglang: str, model: Model, *, single_node: bool) -> None:
        if sglang != _SGLANG:
            raise InputError(f"the lab speculates only on SGLang {_SGLANG}: add --sglang {_SGLANG}")
        if model is Model.TINY_MLA:
            raise InputError(f"the lab has no draft for the model {model.value}")
        if self is Speculation.STANDALONE and not single_node:
            raise InputError("SGLang has no standalone draft in prefill/decode: add --single-node")

    def options(self, role: str, target: dict[str, object], folder: Path) -> dict[str, object]:
        """The engine's options, to go with the `target` model's."""
        if self is Speculation.EAGLE_ON_DECODE and role == "prefill":
            return {}
        options: dict[str, object] = {"num-steps": 2, "eagle-topk": 1, "num-draft-tokens": 3}
        if self is Speculation.STANDALONE:
            options |= {"algorithm": "STANDALONE", "draft-model-path": target["model-path"]}
        else:
            config = json.loads(Path(str(target["model-path"]), "config.json").read_bytes())
            draft = folder / f"draft-{role}"
            draft.mkdir(exist_ok=True)
            (draft / "config.json").write_text(json.dumps(config | _ONE_EAGLE_LAYER))
            options |= {"algorithm": "EAGLE", "draft-model-path": draft}
            options["draft-load-format"] = "dummy"
        return {f"speculative-{name}": value for name, value in options.items()}
