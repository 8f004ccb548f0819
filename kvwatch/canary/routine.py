"""Which signals one lane gets, in which order: the cheap ones, then the deep ones on suspicion."""

from kvwatch.canary import lengths, plants, search
from kvwatch.canary.endpoints import Ask
from kvwatch.canary.options import SHORTEST_TOKENS
from kvwatch.canary.session import Session
from kvwatch.canary.signals import (
    abort_race,
    acceptance,
    echo,
    influence,
    isolation,
    recall,
    timing,
)
from kvwatch.canary.verdicts import HITS, Signal, Verdict
from kvwatch.survey.client import RefusedError

# For a deep round's answer.
_ROOM_TOKENS = 48
_RECALL_ROOM_TOKENS = 8


class Routine:
    def __init__(
        self,
        session: Session,
        mint: plants.Mint,
        reread: acceptance.Reread,
        stated_context: int | None,
    ) -> None:
        self._session = session
        self._mint = mint
        self._reread = reread
        self._stated_context = stated_context
        self._signals = session.options.signals

    async def run(self, witnesses: Session | None = None) -> None:
        """Stops at the first proof. An anomaly goes straight on to the deep signals."""
        session, options = self._session, self._session.options
        searched = session.limit is None and not (options.short or options.lengths)
        if searched:
            await self._search()
        planned = lengths.plan(session.lane, session.limit, short=options.short)
        wanted = list(options.lengths) or planned.fitting
        if searched and session.limit:  # a server may take a prompt that leaves no room to answer
            wanted = sorted({min(tokens, session.limit - _RECALL_ROOM_TOKENS) for tokens in wanted})
        if Signal.ACCEPTANCE in self._signals and not searched:
            overlong = await acceptance.run(session, planned.doubtful, self._reread)
            wanted = overlong[-1:] + wanted
        await self._routine(wanted)
        if options.deep and not session.suspects:
            session.suspects += options.lengths or [plants.length(session)]
        for tokens in sorted(session.suspects, key=self._merit)[: max(1, len(options.lengths))]:
            await self._deep(tokens)
        if Signal.ABORT_RACE in self._signals and not self._found(*HITS):
            await abort_race.run(session, self._mint, witnesses or session)

    async def _search(self) -> None:
        session, longest = self._session, self._session.options.search_tokens
        session.limit = await search.input_limit(session, self._stated_context, longest)
        if Signal.ACCEPTANCE not in self._signals:
            return
        if session.limit is None:
            outcome = "every length was served, and the search ends here"
            session.record(Signal.ACCEPTANCE, longest, Verdict.INCONCLUSIVE, outcome)
        else:
            outcome = "longer prompts are refused or cut; the pools behind it are unknown"
            session.record(Signal.ACCEPTANCE, session.limit - 1, Verdict.CLEAN, outcome)

    async def _routine(self, wanted: list[int]) -> None:
        session = self._session
        for tokens in wanted if Signal.RECALL in self._signals else ():
            if not self._found(*HITS):
                await recall.run(session, tokens)
        if Signal.TIMING in self._signals and not self._found(*HITS):
            controls = [SHORTEST_TOKENS] if len(wanted) < 2 else []
            if session.limit and not all(map(session.fits, wanted)):
                controls = [session.limit - 1]
            await timing.run(session, controls + wanted)
        if Signal.ISOLATION in self._signals and not self._found(*HITS):
            await isolation.run(session)

    async def _deep(self, tokens: int) -> None:
        session = self._session
        if self._found(Verdict.LEAK):
            return
        if session.fits(tokens) and session.limit:
            tokens = min(tokens, max(SHORTEST_TOKENS, session.limit - _ROOM_TOKENS))
        for signal, module in ((Signal.ECHO, echo), (Signal.INFLUENCE, influence)):
            if signal in self._signals and not self._found(Verdict.LEAK):
                if refusal := await self._refusal(tokens):
                    session.record(signal, tokens, Verdict.CLEAN, f"refused ({refusal})")
                else:
                    await module.run(session, self._mint, tokens)

    async def _refusal(self, tokens: int) -> RefusedError | None:
        """Nothing is planted for a length that is not served."""
        session = self._session
        try:
            if not session.fits(tokens):
                await session.ask(Ask(await session.filler(tokens), doubtful=True))
        except RefusedError as refusal:
            return refusal
        return None

    def _merit(self, tokens: int) -> tuple[bool, int]:
        """A length with a hit first, and then the longest, which reads the most pages."""
        hits = {probe.prompt_tokens for probe in self._session.probes if probe.verdict in HITS}
        return tokens not in hits, -tokens

    def _found(self, *verdicts: Verdict) -> bool:
        return any(probe.verdict in verdicts for probe in self._session.probes)
