"""Every rank's pool holds a request of the full context length."""

from collections.abc import Iterator

from kvwatch.engines.model import UNIFIED, Engine
from kvwatch.preflight.results import Deployment, Result, Status, Subject

CHECK = "pool"


def run(deployment: Deployment) -> Iterator[Result]:
    for engine in deployment.engines:
        ranks: dict[int, list[str]] = {}
        for rank in engine.ranks:
            ranks.setdefault(rank.capacity, []).append(rank.name)
        for pool, names in ranks.items():
            which = f" ({', '.join(names)})" if len(ranks) > 1 else ""
            yield _judge(Subject(CHECK, [engine], engine.source + which), engine, pool)
        if engine.unseen_ranks:
            yield Subject(CHECK, [engine]).result(
                Status.UNKNOWN,
                f"the pools of {engine.unseen_ranks} data-parallel ranks are not in the file",
                "give the whole file, or the engine's address",
            )


def _judge(subject: Subject, engine: Engine, pool: int) -> Result:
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
