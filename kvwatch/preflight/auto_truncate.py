"""With auto-truncation each role cuts a prompt to its own limit, so the limits must be equal."""

from collections.abc import Iterator

from kvwatch.engines.model import Engine
from kvwatch.preflight.input_limit import longest_prompts
from kvwatch.preflight.results import Deployment, Result, Status, Subject, lacks_peers

CHECK = "auto_truncate"


def run(deployment: Deployment) -> Iterator[Result]:
    for engine, peers in deployment.paired():
        yield _judge(Subject(CHECK, [engine]), engine, peers)


def _judge(subject: Subject, engine: Engine, peers: list[Engine]) -> Result:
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
