"""The models that an OpenAI-compatible endpoint lists."""

import contextlib

from kvwatch.core.text import printable
from kvwatch.survey.client import Client, RefusedError


def listed(client: Client, url: str) -> dict[str, int | None]:
    """Each model's context length, where it is given. Empty for an endpoint with no list."""
    with contextlib.suppress(RefusedError, AttributeError, LookupError, TypeError):
        models = client.get(f"{url}/v1/models")["data"]
        return {printable(model["id"], 500): _context(model) for model in models}
    return {}


def _context(model: dict[str, object]) -> int | None:
    meta = model.get("meta")
    stated = model.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return stated if type(stated) is int and stated > 0 else None
