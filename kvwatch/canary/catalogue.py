"""The models that an OpenAI-compatible endpoint lists."""

import contextlib

from kvwatch.core.messages import printable
from kvwatch.engines.http import Client, RefusedError

# The first is SGLang's and vLLM's. Gateways use the others.
_CONTEXT_FIELDS = (
    "max_model_len",
    "context_length",
    "context_window",
    "max_context_length",
    "max_input_tokens",
)


def listed(client: Client, url: str) -> dict[str, int | None]:
    """Each model's context length, where it is given. Empty for an endpoint with no list."""
    with contextlib.suppress(RefusedError, AttributeError, LookupError, TypeError):
        models = client.get(f"{url}/v1/models")["data"]
        return {printable(model["id"], 500): _context(model) for model in models}
    return {}


def _context(model: dict[str, object]) -> int | None:
    meta = model.get("meta")
    given = [
        *map(model.get, _CONTEXT_FIELDS),
        meta.get("n_ctx") if isinstance(meta, dict) else None,
    ]
    return next(filter(None, map(_tokens, given)), None)


def _tokens(value: object) -> int | None:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            return max(0, int(value))
    return None
