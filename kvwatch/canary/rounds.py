"""One canary round: plant a marker in the pool, then see whether other prompts can read it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from kvwatch.canary.markers import Marker
from kvwatch.canary.prompts import Sizer, Template
from kvwatch.survey.client import Answer, Client, RefusedError, UnavailableError
from kvwatch.survey.engines import Engine

DEFAULT_PLANT_TOKENS = 200_000
ANSWER_TOKENS = 40
# Clears the few tokens by which lengths and the engines' comparisons can be off.
_MARGIN = 8
_LONGEST_PLANT = 32_768
# Stale pages often give nonsense or a miscopied marker, so an anomaly earns further tries.
_MARKERS_AFTER_ANOMALY = 4
_PROBES_PER_MARKER = 2
_FIRST_TIMEOUT_S = 120.0
_LEAST_TIMEOUT_S = 15.0


class Verdict(str, Enum):
    CLEAN = "clean"
    LEAK = "leak"
    ANOMALY = "anomaly"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Probe:
    prompt_tokens: int
    limit: int
    side: str
    verdict: Verdict
    outcome: str


@dataclass
class Round:
    """What a round found. It holds no marker and no answer."""

    model: str
    verdict: Verdict = Verdict.INCONCLUSIVE
    detail: str = ""
    planted_tokens: int = 0
    tokens_spent: int = 0
    probes: list[Probe] = field(default_factory=list)
    # The `source` of each engine that was probed and found clean.
    passed: list[str] = field(default_factory=list)


class Canary:
    """Runs one round. `engines` are the ones behind `url` that serve `model`."""

    def __init__(
        self,
        client: Client,
        url: str,
        model: str,
        engines: Sequence[Engine],
        *,
        plant_tokens: int = DEFAULT_PLANT_TOKENS,
        progress: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._client = client
        self._url = url
        self._engines = engines
        self._plant_tokens = plant_tokens
        self._progress = progress
        self._markers: list[Marker] = []
        self._round = Round(model)
        self._s_per_prompt_token = 0.0
        self._s_per_answer = _FIRST_TIMEOUT_S

    def run(self, unreadable: Sequence[str] = ()) -> Round:
        """`unreadable` names engines whose limits are unknown, which rules out "clean"."""
        result = self._round
        if not self._engines:
            result.detail = "no engine's limits are known, so there is nothing to probe around"
            return result
        try:
            self._plant_and_probe()
        except UnavailableError as error:
            result.detail = f"the round could not finish: {error}"
        self._conclude(unreadable)
        return result

    def _plant_and_probe(self) -> None:
        limits = sorted({engine.input_limit for engine in self._engines})
        probes = Sizer(Template.probe(), self._count_tokens)
        began = time.monotonic()
        self._ask(probes.at_most(0), 0, ANSWER_TOKENS)
        self._s_per_answer = time.monotonic() - began
        plant_length = min(limits[0] - _MARGIN, _LONGEST_PLANT, self._plant_tokens)
        self._plant(plant_length)

        plan = [
            (tokens, limit, side)
            for limit in limits
            for side, tokens in (
                ("over", limit + _MARGIN),
                ("under", limit - ANSWER_TOKENS - _MARGIN),
            )
        ]
        # A probe that every pool holds overwrites the plant, so it goes last.
        for tokens, limit, side in sorted(plan, key=lambda p: (p[0] < limits[0], p[0])):
            verdict = self._probe(probes, tokens, limit, side, fits=tokens < limits[0])
            if verdict is Verdict.ANOMALY:
                self._insist(probes, plant_length, tokens, limit, side)
            if verdict in (Verdict.LEAK, Verdict.ANOMALY):
                return

    def _insist(self, probes: Sizer, plant_length: int, tokens: int, limit: int, side: str) -> None:
        """Try to turn an anomaly into proof."""
        for _ in range(_MARKERS_AFTER_ANOMALY):
            self._plant(plant_length)
            for _ in range(_PROBES_PER_MARKER):
                if self._probe(probes, tokens, limit, side, fits=False) is Verdict.LEAK:
                    return

    def _plant(self, length: int) -> None:
        """Free pages are handed out in turn, so a pool's worth of plants leaves none unmarked."""
        self._markers.append(Marker.fresh())
        plants = Sizer(Template.plant(self._markers[-1]), self._count_tokens)
        wanted, planted = min(self._reading_pool(), self._plant_tokens), 0
        for _ in range(self._plant_tokens // max(length, 1)):
            if planted >= wanted:
                return
            self._progress(f"Planting a marker: {planted} of {wanted} tokens")
            began = time.monotonic()
            tokens = self._ask(plants.at_most(length), length, 1).prompt_tokens
            pace = (time.monotonic() - began) / max(tokens, 1)
            self._s_per_prompt_token = max(self._s_per_prompt_token, pace)
            planted += tokens
            self._round.planted_tokens += tokens

    def _probe(self, probes: Sizer, tokens: int, limit: int, side: str, *, fits: bool) -> Verdict:
        self._progress(f"Probing with {tokens} tokens, {side} the limit of {limit}")
        verdict, outcome = self._judge(probes.at_least(tokens), tokens, fits)
        self._round.probes.append(Probe(tokens, limit, side, verdict, outcome))
        return verdict

    def _judge(self, prompt: str, tokens: int, fits: bool) -> tuple[Verdict, str]:
        try:
            answer = self._ask(prompt, tokens, ANSWER_TOKENS)
        except RefusedError as refusal:
            return Verdict.INCONCLUSIVE if fits else Verdict.CLEAN, f"refused ({refusal})"
        if any(marker.appears_in(answer.text) for marker in self._markers):
            return Verdict.LEAK, "the answer holds another request's marker"
        prefill_limits = [e.input_limit for e in self._engines if e.role == "prefill"]
        if prefill_limits and answer.prompt_tokens > max(prefill_limits):
            return Verdict.ANOMALY, "answered, though no prefill node can hold the prompt"
        return Verdict.CLEAN, "answered without the marker"

    def _conclude(self, unreadable: Sequence[str]) -> None:
        result = self._round
        # A prefill node that could not be read may be the one that held the prompt.
        anomaly = () if unreadable else (Verdict.ANOMALY,)
        for verdict in (Verdict.LEAK, *anomaly, Verdict.INCONCLUSIVE):
            if probe := next((p for p in result.probes if p.verdict is verdict), None):
                result.verdict = verdict
                result.detail = f"a probe of {probe.prompt_tokens} tokens: {probe.outcome}"
                return
        if result.detail:
            return
        roles = {engine.role for engine in self._engines}
        if unreadable:
            result.detail = f"the limits of {', '.join(unreadable)} are unknown"
        elif roles in ({"prefill"}, {"decode"}):
            result.detail = f"only the {roles.pop()} side's limits are known"
        else:
            result.verdict = Verdict.CLEAN
            share = min(1.0, result.planted_tokens / self._reading_pool())
            result.detail = f"no probe saw the marker, which was planted in {share:.0%} of the pool"

    def _reading_pool(self) -> int:
        readers = [engine for engine in self._engines if engine.role != "prefill"]
        return sum(engine.pool_tokens for engine in readers or self._engines)

    def _count_tokens(self, prompt: str) -> int:
        return self._ask(prompt, 0, 1).prompt_tokens

    def _ask(self, prompt: str, tokens: int, max_tokens: int) -> Answer:
        # Attention makes long prompts slower per token than the plants that were timed.
        expected_s = self._s_per_answer + 2 * self._s_per_prompt_token * tokens
        timeout_s = max(_LEAST_TIMEOUT_S, 2 * expected_s)
        if max_tokens == 1:
            timeout_s = max(timeout_s, _FIRST_TIMEOUT_S)
        self._round.tokens_spent += tokens
        answer = self._client.complete(self._url, self._round.model, prompt, max_tokens, timeout_s)
        self._round.tokens_spent += answer.prompt_tokens - tokens
        return answer
