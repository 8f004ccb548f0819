"""Reads an OpenAI-style answer, from its frames or whole."""

import math
from typing import Any

from kvwatch.canary.endpoints import Answer
from kvwatch.core.documents import whole
from kvwatch.engines.http import RefusedError, UnavailableError

_REASONING_FIELDS = ("reasoning_content", "reasoning")


class Reader:
    def __init__(self, url: str) -> None:
        self.reasoned = False
        self._url = url
        self._text: list[str] = []
        self._logprobs: list[dict[str, float]] = []
        self._usage: int | None = None
        self._cached: int | None = None
        self._first_token_s: float | None = None
        self._chose = self._ended = False

    def take(self, frame: Any, elapsed_s: float) -> None:
        """None ends the stream."""
        try:
            self._take(frame, elapsed_s)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise UnavailableError(f"{self._url} did not answer with a completion") from None

    def answer(self, elapsed_s: float) -> Answer:
        if not self._ended:
            raise UnavailableError(f"the stream from {self._url} was cut off")
        if not self._chose:
            raise UnavailableError(f"{self._url} did not answer with a completion")
        if self._usage is None:
            raise NoUsageError(f"{self._url} does not say how many prompt tokens it counted")
        first_s = elapsed_s if self._first_token_s is None else self._first_token_s
        return Answer("".join(self._text), self._usage, first_s, self._cached, self._logprobs)

    def _take(self, frame: Any, elapsed_s: float) -> None:
        if frame is None:
            self._ended = True
            return
        if frame.get("error") or frame.get("object") == "error":
            self._fail()
        if (usage := frame.get("usage")) and usage.get("prompt_tokens") is not None:
            self._usage = whole(usage["prompt_tokens"])
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self._cached = self._cached if cached is None else whole(cached, -1)
        if (cached := (frame.get("timings") or {}).get("cache_n")) is not None:  # llama.cpp
            self._cached = whole(cached, -1)
        for choice in (frame.get("choices") or [])[:1]:
            if choice.get("finish_reason") in ("abort", "error"):
                self._fail()
            self._chose = True
            self._ended |= bool(choice.get("finish_reason"))
            self._logprobs += _logprobs(choice.get("logprobs") or {})
            if text := self._text_of(choice):
                self._text.append(text)
                if self._first_token_s is None:
                    self._first_token_s = elapsed_s

    def _text_of(self, choice: Any) -> str:
        message = choice.get("delta") or choice.get("message") or {}
        # Some servers send the same reasoning under both names.
        reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), "")
        content = message.get("content") or choice.get("text") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        self.reasoned |= bool(reasoning) or "<think>" in content
        return "".join([reasoning, content])

    def _fail(self) -> None:
        if self._text:
            raise UnavailableError(f"the stream from {self._url} ended in an error")
        raise RefusedError("an error inside a 200")


class NoUsageError(UnavailableError):
    """Lengths cannot be made exact."""


def _logprobs(logprobs: Any) -> list[dict[str, float]]:
    if logprobs.get("content"):
        tops = [
            {top["token"]: top["logprob"] for top in position.get("top_logprobs") or []}
            for position in logprobs["content"]
        ]
    else:
        tops = [top or {} for top in logprobs.get("top_logprobs") or []]
    return [finite(top) for top in tops]


def finite(logprobs: dict[Any, Any]) -> dict[str, float]:
    numbers = ((str(token), float(v)) for token, v in logprobs.items() if v is not None)
    return {token: value for token, value in numbers if math.isfinite(value)}
