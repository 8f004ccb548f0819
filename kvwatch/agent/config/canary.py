"""The `canary` section of the config file."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from kvwatch.agent.config.sections import ANY_CASE, NUMBER, Section
from kvwatch.agent.config.values import File
from kvwatch.canary import options
from kvwatch.canary.options import Api, Options
from kvwatch.canary.verdicts import Signal

_Tokens = Annotated[int, NUMBER, Field(ge=options.SHORTEST_TOKENS, le=options.LONGEST_TOKENS)]
_Seconds = Annotated[float, NUMBER, Field(ge=1)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class CanaryConfig(Section):
    enabled: bool = True
    interval_s: _Seconds = 900
    long_interval_s: _Seconds = 86_400
    # Of the deployment's time. Short and long rounds get half each.
    capacity_share: Annotated[float, NUMBER] = Field(default=0.01, gt=0, le=1)
    tokens_per_hour: Annotated[int, NUMBER, Field(gt=0)] | None = None
    plant_tokens: _Tokens = options.DEFAULT_PLANT_TOKENS
    search_tokens: _Tokens | None = None
    signals: (
        Annotated[list[Annotated[Signal, ANY_CASE]], BeforeValidator(_listed), Field(min_length=1)]
        | None
    ) = None
    abort_race: bool = False
    # For an endpoint whose engines cannot be read, and that lists more models than these.
    models: Annotated[list[str], BeforeValidator(_listed)] = []
    direct: bool = True
    api: Annotated[Api | None, ANY_CASE] = None
    stream: bool | None = None
    salted: bool = False
    key_file: File | None = None

    def for_round(self, *, short: bool) -> Options:
        signals = frozenset(self.signals or options.DEFAULT_SIGNALS)
        return Options(
            signals=signals | {Signal.ABORT_RACE} if self.abort_race else signals,
            short=short,
            plant_tokens=self.plant_tokens,
            search_tokens=self.search_tokens,
            direct=self.direct,
            api=self.api,
            stream=self.stream,
            salted=self.salted,
        )
