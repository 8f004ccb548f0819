"""Checks that pools, contexts and input limits fit together."""

import dataclasses
from collections.abc import Iterator

from kvwatch.engines import versions
from kvwatch.engines.model import DECODE, LIMIT_MARGIN, PREFILL, UNIFIED, Engine
from kvwatch.preflight.results import Deployment, Result, Status, Subject, lacks_peers

POOL = "pool"
INPUT_LIMIT = "input_limit"
AUTO_TRUNCATE = "auto_truncate"


def pool(deployment: Deployment) -> Iterator[Result]:
    """Every rank's pool holds a request of the full context length."""
    for engine in deployment.engines:
        ranks: dict[int, list[str]] = {}
        for rank in engine.ranks:
            ranks.setdefault(rank.capacity, []).append(rank.name)
        for pool, names in ranks.items():
            which = f" ({', '.join(names)})" if len(ranks) > 1 else ""
            yield _judge_pool(Subject(POOL, [engine], engine.source + which), engine, pool)
        if engine.unseen_ranks:
            yield Subject(POOL, [engine]).result(
                Status.UNKNOWN,
                f"the pools of {engine.unseen_ranks} data-parallel ranks are not in the file",
                "give the whole file, or the engine's address",
            )


def _judge_pool(subject: Subject, engine: Engine, pool: int) -> Result:
    context = engine.context_length
    values = {"role": engine.role, "pool_tokens": pool, "context_length": context}
    if context is None:
        detail = f"the {engine.role} pool holds {pool} tokens, and the context length is unknown"
        return subject.result(Status.UNKNOWN, detail, "start it with --context-length", **values)
    if pool >= context:
        detail = f"the {engine.role} pool holds {pool} tokens, enough for the context of {context}"
        return subject.result(Status.PASS, detail, **values)
    # With no handoff, a prompt that does not fit is merely refused.
    status = Status.WARN if engine.role == UNIFIED else Status.FAIL
    return subject.result(
        status,
        f"the {engine.role} pool holds {pool} tokens, fewer than the context length of {context}",
        f"set --context-length {pool} on every node, or grow this pool to {context} tokens with"
        " --mem-fraction-static and --max-total-tokens",
        **values,
    )


def longest_prompts(engine: Engine, other: Engine) -> list[int]:
    """For each rank of `engine`, the longest prompt it takes, in terms comparable with `other`."""
    limits = [rank.input_limit for rank in engine.ranks]
    if other.from_log and engine.context_length:
        # A log does not show what speculation reserves, so neither side may count it.
        sizes = (min(rank.capacity, engine.context_length) for rank in engine.ranks)
        limits = [size - LIMIT_MARGIN for size in sizes]
    # Only from 1.0 is a prompt of exactly the limit accepted.
    known = [versions.at_least(side.version, "1.0") for side in (engine, other)]
    inclusive = None not in known and known[0]
    return [limit if inclusive else limit - 1 for limit in limits]


def input_limit(deployment: Deployment) -> Iterator[Result]:
    """No decode node accepts a prompt that a prefill node rejects."""
    for engine, peers in deployment.paired():
        if not peers:
            yield lacks_peers(Subject(INPUT_LIMIT, [engine]))
        elif engine.role == PREFILL:
            yield _judge_limit(engine, max(peers, key=lambda decode: _excess(engine, decode)))
        elif engine.role == DECODE:
            # The worst pair of each decode node, unless its prefill node has reported it.
            prefill = max(peers, key=lambda prefill: _excess(prefill, engine))
            worst = max(deployment.peers(prefill), key=lambda decode: _excess(prefill, decode))
            if worst is not engine:
                yield _judge_limit(prefill, engine)


def _excess(prefill: Engine, decode: Engine) -> int:
    return max(longest_prompts(decode, prefill)) - min(longest_prompts(prefill, decode))


def _judge_limit(prefill: Engine, decode: Engine) -> Result:
    subject = Subject(INPUT_LIMIT, [prefill, decode])
    sent, read = min(longest_prompts(prefill, decode)), max(longest_prompts(decode, prefill))
    values = {"prefill_longest_prompt": sent, "decode_longest_prompt": read}
    if read <= sent:
        detail = f"decode takes prompts of up to {read} tokens, and prefill up to {sent}"
        return subject.result(Status.PASS, detail, **values)
    room = min(max(rank.capacity for rank in decode.ranks), decode.context_length or read)
    result = subject.result(
        Status.FAIL,
        f"decode takes prompts of up to {read} tokens, but prefill only up to {sent}",
        f"set --context-length {room - (read - sent)} on decode."
        f" To find past exposure: kvwatch audit LOG --limit {sent}",
        **values,
    )
    # A sound decode node is not to blame for a peer whose pool is short.
    short = prefill.pool_tokens < (prefill.context_length or 0)
    return dataclasses.replace(result, engines=(prefill.name,)) if short else result


def auto_truncate(deployment: Deployment) -> Iterator[Result]:
    """With it each role cuts a prompt to its own limit, so the limits must be equal."""
    for engine, peers in deployment.paired():
        yield _judge_truncate(Subject(AUTO_TRUNCATE, [engine]), engine, peers)


def _judge_truncate(subject: Subject, engine: Engine, peers: list[Engine]) -> Result:
    truncates = engine.setup.auto_truncate
    if truncates is None:
        fix = "give a log that holds the server_args line"
        return subject.result(Status.UNKNOWN, "--allow-auto-truncate cannot be seen", fix)
    if not truncates:
        return subject.result(Status.PASS, "--allow-auto-truncate is off", auto_truncate=False)
    if not peers:
        return lacks_peers(subject)
    for peer in peers:
        limits = sorted({*longest_prompts(engine, peer), *longest_prompts(peer, engine)})
        if len(limits) > 1:
            return subject.result(
                Status.FAIL,
                f"--allow-auto-truncate is on, and between it and {peer.source} the longest prompt"
                f" ranges from {limits[0]} to {limits[-1]} tokens",
                "remove --allow-auto-truncate",
                auto_truncate=True,
                longest_prompts=limits,
            )
    detail = "--allow-auto-truncate is on, and every limit is the same"
    return subject.result(Status.PASS, detail, auto_truncate=True, longest_prompts=limits)
