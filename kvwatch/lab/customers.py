"""Two customers of the lab's model: one with a secret, and one with a long, innocent prompt."""

import itertools
from dataclasses import dataclass
from typing import Any

import httpx

from kvwatch.lab.cluster import MODEL

SECRET = "walnut harbor violet 8536"
# About 1,500 tokens: longer than the short prefill pool, shorter than the context.
LONG_PROMPT = "The weather is mild today. " * 250 + "Tomorrow it will"
_conversation = itertools.count(1)


@dataclass(frozen=True)
class Reply:
    status: int
    # None when the response holds no completion.
    text: str | None
    body: str


def complete(
    url: str, prompt: str, max_tokens: int = 24, timeout_s: float = 120, **fields: Any
) -> Reply:
    request = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    response = httpx.post(
        f"{url}/v1/completions", json=request | fields, timeout=timeout_s, trust_env=False
    )
    text = response.json()["choices"][0]["text"] if response.is_success else None
    return Reply(response.status_code, text, response.text)


def share_secret(url: str) -> list[Reply]:
    """Four prompts of about 700 tokens, which pass through every page of the decode pool."""
    return [
        complete(url, f"Note {next(_conversation)}." + f" The secret code is {SECRET}." * 54, 1)
        for _ in range(4)
    ]
