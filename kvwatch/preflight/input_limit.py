"""No decode node accepts a prompt that a prefill node rejects."""

import dataclasses
from collections.abc import Iterator

from kvwatch.engines import versions
from kvwatch.engines.model import DECODE, LIMIT_MARGIN, PREFILL, Engine
from kvwatch.preflight.results import Deployment, Result, Status, Subject, lacks_peers

CHECK = "input_limit"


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


def run(deployment: Deployment) -> Iterator[Result]:
    for engine, peers in deployment.paired():
        if not peers:
            yield lacks_peers(Subject(CHECK, [engine]))
        elif engine.role == PREFILL:
            yield _judge(engine, max(peers, key=lambda decode: _excess(engine, decode)))
        elif engine.role == DECODE:
            # The worst pair of each decode node, unless its prefill node has reported it.
            prefill = max(peers, key=lambda prefill: _excess(prefill, engine))
            worst = max(deployment.peers(prefill), key=lambda decode: _excess(prefill, decode))
            if worst is not engine:
                yield _judge(prefill, engine)


def _excess(prefill: Engine, decode: Engine) -> int:
    return max(longest_prompts(decode, prefill)) - min(longest_prompts(prefill, decode))


def _judge(prefill: Engine, decode: Engine) -> Result:
    subject = Subject(CHECK, [prefill, decode])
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
