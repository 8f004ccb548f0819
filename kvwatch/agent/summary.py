"""A status in words, shared by the status page and `kvwatch status`."""

import datetime
from dataclasses import dataclass
from typing import Any

from kvwatch.core.reports import ACTIVE


@dataclass(frozen=True)
class Section:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    if_empty: str


def moment(timestamp: float) -> str:
    at = datetime.datetime.fromtimestamp(timestamp, datetime.timezone.utc)
    return at.strftime("%Y-%m-%d %H:%M:%SZ")


def headline(status: dict[str, Any]) -> str:
    return f"Node {status['node']}, deployment {status['deployment']}, mode {status['mode']}"


def sections(status: dict[str, Any]) -> list[Section]:
    idle = status["canary_idle_because"]
    unreadable = [
        (url, "", "unreadable", "", why) for url, why in status["unreadable_engines"].items()
    ]
    return [
        Section(
            "Models",
            ("Model", "State", "Why", "Canary"),
            [_model(model, idle) for model in status["models"]],
            "No model is known.",
        ),
        Section(
            "Engines",
            ("Engine", "Role", "State", "Pool / context", "Checks"),
            [*map(_engine, status["engines"]), *unreadable],
            "No engine is watched. The hooks and the agent must share KVWATCH_DIR.",
        ),
        Section(
            "Preflight",
            ("Result", "Check", "Node", "Found", "Fix"),
            [
                (r["status"], r["check"], r["subject"], r["detail"], r["fix"])
                for r in status["preflight"]
                if r["status"] in ("fail", "warn")
            ],
            "No preflight check fails or warns.",
        ),
        Section(
            "Incidents",
            ("Incident", "Model", "Class", "Findings", "Last seen"),
            [
                (str(i["id"]), i["model"], i["class"], str(i["findings"]), moment(i["last_seen"]))
                for i in status["incidents"]
            ],
            "No incidents.",
        ),
    ]


def _model(model: dict[str, Any], idle: str | None) -> tuple[str, ...]:
    why = ""
    if latch := model["latch"]:
        why = f"{latch['reason']} ({latch['by']}, {moment(latch['since'])}); "
        why += f"{model['refusing_ranks']} of {model['hooked_ranks']} hooked ranks refuse"
    elif held := model["held_engines"]:
        why = f"/readyz holds back {', '.join(held)}: see the preflight results"
    if not model["hooked_ranks"]:
        why = "; ".join(filter(None, [why, "no hooks report on it here"]))
    canary = f"not running: {idle}" if idle else "no round yet"
    if last := model["canary"]:
        canary = f"{last['verdict']} at {moment(last['time'])}"
    return model["name"], model["state"], why, canary


def _engine(engine: dict[str, Any]) -> tuple[str, ...]:
    notes = [f"{check}: {why}" for check, why in engine["coverage"].items() if why != ACTIVE]
    if counters := engine["counters"]:
        notes += [f"{count} {result}" for result, count in sorted(counters["handoffs"].items())]
        if stamped := counters["totals"].get("stamped_handoffs"):
            notes.append(f"{stamped} stamped")
    else:
        notes.append("unverified: no hooks report here")
    rank = "" if engine["rank"] is None else f" rank {engine['rank']}"
    return (
        f"{engine['engine']}{rank}",
        engine["role"],
        engine["state"],
        f"{engine['pool_tokens']} / {engine['context_length'] or 'unknown'}",
        ", ".join(notes) or "all active",
    )
