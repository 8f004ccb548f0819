"""Any OpenAI-compatible endpoint. The first requests find out which dialect it speaks."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvwatch.canary import wire
from kvwatch.canary.endpoints import Abilities, Answer, Ask, Send
from kvwatch.canary.openai_answers import NoUsageError, Reader
from kvwatch.canary.options import Api, Options
from kvwatch.canary.prompts import Piece, Prompt, UsageRuler, fresh_start
from kvwatch.canary.timer import Timer
from kvwatch.core.errors import InputError
from kvwatch.engines.http import RefusedError, UnavailableError

# What a server answers to a route or a field that it does not have.
_NOT_SPOKEN = (400, 404, 405, 422, 501)
_TOP_LOGPROBS = (20, 5)
_REASONING_TOKENS = 512


@dataclass(frozen=True)
class Dialect:
    api: Api
    stream: bool
    # Takes `max_completion_tokens`, and no temperature.
    strict: bool = False
    top_logprobs: int = 0


class OpenAiEndpoint:
    def __init__(
        self, link: wire.Wire, url: str, model: str, options: Options, timer: Timer
    ) -> None:
        self.abilities = Abilities()
        self.dialect = Dialect(Api.COMPLETIONS, stream=True)
        self._link = link
        self._url = url
        self._model = model
        self._options = options
        self._timer = timer
        self._ruler: UsageRuler | None = None
        self._reasoned = False

    async def greet(self, send: Send) -> None:
        async def count(text: str) -> int:
            return (await send(Ask(_plain(text)))).prompt_tokens

        await self.find_dialect(send)
        chat = self.dialect.api is Api.CHAT
        self.abilities = Abilities(
            continues=not chat,
            reasoning_tokens=_REASONING_TOKENS * (chat and (self._reasoned or self.dialect.strict)),
            logprobs=await self._find_logprobs(send),
            salts=self._options.salted,
        )
        self._ruler = UsageRuler(count)

    async def find_dialect(self, send: Send) -> None:
        problems: list[UnavailableError] = []
        for self.dialect in self._dialects():  # noqa: B020
            try:
                await send(Ask(_plain(fresh_start()), max_tokens=4))
            except NoUsageError as error:
                problems.insert(0, error)
            except RefusedError as error:
                if error.status not in _NOT_SPOKEN:
                    raise UnavailableError(f"{self._url} refused a short prompt: {error}") from None
                problems.append(error)
            else:
                return
        if isinstance(problems[0], NoUsageError):
            raise problems[0]
        raise InputError(
            f"{self._url} refused a short prompt for the model {self._model!r} ({problems[0]}):"
            " check the address and the model's name"
        )

    async def measure(self, start: str, texts: Sequence[str]) -> list[Piece]:
        assert self._ruler
        return await self._ruler.measure(start, texts)

    async def ask(self, ask: Ask, deadline_s: float) -> Answer:
        return await wire.within(ask.abandon_after_s or deadline_s, self._ask(ask))

    async def _ask(self, ask: Ask) -> Answer:
        chat = self.dialect.api is Api.CHAT
        url = f"{self._url}/v1/{'chat/' * chat}completions"
        content = json.dumps(self._body(ask)).encode()
        reader, began = Reader(url), self._timer.monotonic()
        async with contextlib.aclosing(self._link.frames(url, content)) as frames:
            async for frame in frames:
                reader.take(frame, self._timer.monotonic() - began)
        self._reasoned |= reader.reasoned
        return reader.answer(self._timer.monotonic() - began)

    def _body(self, ask: Ask) -> dict[str, Any]:
        dialect, text = self.dialect, ask.prompt.text()
        body: dict[str, Any] = {"model": self._model, "stream": dialect.stream}
        if dialect.stream:
            body["stream_options"] = {"include_usage": True}
        if dialect.strict:
            body["max_completion_tokens"] = ask.max_tokens
        else:
            body |= {"max_tokens": ask.max_tokens, "temperature": 0}
        if dialect.api is Api.CHAT:
            body["messages"] = [{"role": "user", "content": text}]
            logprobs: dict[str, Any] = {"logprobs": True, "top_logprobs": dialect.top_logprobs}
        else:
            body["prompt"] = text
            logprobs = {"logprobs": dialect.top_logprobs}
        if ask.salted:
            body["cache_salt"] = ask.prompt.salt
        return body | logprobs if ask.logprobs else body

    def _dialects(self) -> Iterator[Dialect]:
        options = self._options
        for api, strict in ((Api.COMPLETIONS, False), (Api.CHAT, False), (Api.CHAT, True)):
            for stream in (True, False):
                if options.api in (None, api) and options.stream in (None, stream):
                    yield Dialect(api, stream, strict)

    async def _find_logprobs(self, send: Send) -> bool:
        for count in _TOP_LOGPROBS:
            self.dialect = dataclasses.replace(self.dialect, top_logprobs=count)
            try:
                answer = await send(Ask(_plain(fresh_start()), max_tokens=2, logprobs=True))
            except RefusedError as error:
                if error.status not in _NOT_SPOKEN:
                    break
            else:
                return any(answer.logprobs)
        return False


def _plain(text: str) -> Prompt:
    return Prompt(((Piece(text, 0), 1),), salt="")
