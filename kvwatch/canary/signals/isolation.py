"""Isolation: a prompt sent under one `cache_salt` is no cache hit under another."""

import dataclasses
import secrets

from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import SHORTEST_TOKENS, Signal, Verdict
from kvwatch.canary.prompts import Layout, Prompt
from kvwatch.canary.session import Session
from kvwatch.core.markers import WORDS
from kvwatch.engines.http import RefusedError

# A request that is retried or restarted can hit what it cached itself, so one hit is no proof.
_HITS_NEEDED = 3
_PAGES = 3


async def run(session: Session) -> Verdict:
    page = max((node.engine.page_size or 1 for node in session.lane.nodes), default=64)
    tokens = max(SHORTEST_TOKENS, _PAGES * page)
    session.tell(f"isolation at {tokens} tokens")
    verdict, outcome = Verdict.UNSUPPORTED, "three pages do not fit the input limit"
    if session.fits(tokens):
        verdict, outcome = await _judge(session, tokens)
    session.record(Signal.ISOLATION, tokens, verdict, outcome)
    return verdict


async def _judge(session: Session, tokens: int) -> tuple[Verdict, str]:
    for _ in range(_HITS_NEEDED):
        tails = [f" {word}" for word in secrets.SystemRandom().sample(WORDS, 3)]
        first, again, other = await session.compose(Layout(tails=tails), tokens)
        try:
            # What is cached of a fresh prompt is a gateway's own preamble.
            before = await _cached(session, first)
        except RefusedError as refusal:
            if refusal.status not in (400, 422) or session.endpoint.abilities.salts:
                raise
            return Verdict.UNSUPPORTED, "the endpoint refuses `cache_salt`"
        enough = before + (tokens - before) // 2
        if await _cached(session, dataclasses.replace(other, salt=secrets.token_hex(16))) > enough:
            continue
        if await _cached(session, again) > enough:
            return Verdict.CLEAN, "a hit under its own salt, and none under another"
        return Verdict.UNSUPPORTED, "the endpoint reports no cache hit under the same salt either"
    if session.endpoint.abilities.salts:
        return Verdict.LEAK, f"{_HITS_NEEDED} prompts were cache hits under another salt"
    return Verdict.UNSUPPORTED, "the endpoint ignores `cache_salt`: all callers share its cache"


async def _cached(session: Session, prompt: Prompt) -> int:
    return (await session.ask(Ask(prompt, salted=True))).cached_tokens or 0
