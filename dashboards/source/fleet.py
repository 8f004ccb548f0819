"""Is any model leaking, disabled or unwatched?"""

import functools

from dashboards.source.panels import (
    AGENT,
    ANY_IS_BAD,
    ANY_WARNS,
    BELOW_ZERO_IS_BAD,
    FAILS,
    frame,
    graph,
    increase,
    listing,
    number,
    of,
    rate,
    states,
)

_INFO = of("agent_info", scope=AGENT)
_LEAK, _FAILED = 'class="leak"', 'state="failed"'
_DEPLOYMENT = f"max by (job, instance, deployment) ({_INFO})"


def _per_model(aggregate: str, series: str, *more: str) -> str:
    labels = ", ".join(["deployment", "model", *more])
    joined = f"{series} * on (job, instance) group_left (deployment) {_DEPLOYMENT}"
    return f"{aggregate} by ({labels}) ({joined})"


_LEAKING = f"clamp_max({_per_model('max', of('pages_open', _LEAK))}, 1)"
_DISABLED = _per_model("max", of("model_disabled"))
# An agent of an older release has only the second series.
_MISSED = (
    f"({_per_model('max', of('model_fault_unwatched'))}"
    f" or 1 - {_per_model('min', of('engine_watched'))} or 0 * {_DISABLED})"
)
# Gravest first, each with its value and colour in the timeline.
_CONDITIONS = {
    "leaking": (3, "purple"),
    "partly_disabled": (4, "dark-red"),
    "disabled": (2, "red"),
    "refused": (5, "red"),
    "unwatched": (1, "dark-orange"),
    "partly_watched": (6, "orange"),
    "troubled": (7, "yellow"),
    "unproven": (8, "blue"),
    "observed": (9, "light-yellow"),
    "serving": (0, "green"),
    # Only if every agent says so: each may know only its own engines.
    "not_serving": (10, "gray"),
}
_LEVELS = {
    "unseen": (3, "red"),
    "unproven": (2, "blue"),
    "reported": (1, "orange"),
    "stopped": (0, "green"),
}


def _gravest(metric: str, label: str, values: dict[str, tuple[int, str]], *more: str) -> str:
    """The value of the first of `values` that any agent gives."""
    matches = {f'{label}="{name}"': value for name, (value, _) in values.items()}
    return " or ".join(
        f"{_per_model('max', of(metric, match), *more)} * {value}"
        for match, value in matches.items()
    )


def _names(values: dict[str, tuple[int, str]]) -> list[tuple[str, str]]:
    in_order = sorted(values.items(), key=lambda item: item[1])
    return [(name.replace("_", " "), colour) for name, (_, colour) in in_order]


def _models_in(aggregate: str, condition: str) -> str:
    """1 for each model that any (`max`) or every (`min`) agent has in the condition, or else 0."""
    some = _per_model("max", of("model_condition", f'condition="{condition}"'))
    others = _per_model("max", of("model_condition", f'condition!="{condition}"'))
    return f"({some} or 0 * {others})" if aggregate == "max" else f"(0 * {others} or {some})"


_STILL_SERVING = _models_in("max", "partly_disabled")
_NOT_SERVING = _models_in("min", "not_serving")


def build():
    tile = functools.partial(number, width=3)
    now = [
        tile("Leaking", "Models with an open leak.", f"sum({_LEAKING})", ANY_IS_BAD),
        tile("Disabled", "Models that some node refuses.", f"sum({_DISABLED})", ANY_IS_BAD),
        tile(
            "Still serving",
            "Disabled models of which some engine or node is not seen to be out.",
            f"sum({_STILL_SERVING})",
            ANY_IS_BAD,
        ),
        tile(
            "Unwatched",
            "Models on which the hooks would miss some fault, on some engine.",
            f"sum({_MISSED})",
            ANY_WARNS,
        ),
        tile(
            "Not serving",
            "Models that are not disabled, and have no running engine that any agent knows of.",
            f"sum({_NOT_SERVING})",
            ANY_WARNS,
        ),
        tile(
            "Agents down",
            "Agents that Prometheus cannot scrape. The other panels know nothing of their nodes.",
            f"sum(1 - up{{{AGENT}}} and on (job) last_over_time({_INFO}[1d]))",
            ANY_IS_BAD,
        ),
        tile(
            "Failed actions",
            "Actions that could not take a model out, or bring it back.",
            f"sum({of('action_state', _FAILED)} or 0 * {_INFO})",
            ANY_IS_BAD,
        ),
        tile(
            "Pages waiting",
            "Events that PagerDuty has yet to accept.",
            f"sum({of('outbox_depth', scope=AGENT)})",
            ANY_WARNS,
        ),
        listing(
            "Models",
            "One row for each model of each deployment.",
            {
                "Leaking": (_LEAKING, "bool_yes_no", ANY_IS_BAD),
                "Disabled": (_DISABLED, "bool_yes_no", ANY_IS_BAD),
                "Still serving": (_STILL_SERVING, "bool_yes_no", ANY_IS_BAD),
                "Unwatched": (_MISSED, "bool_yes_no", ANY_WARNS),
                "Not serving": (_NOT_SERVING, "bool_yes_no", ANY_WARNS),
                "Least headroom (tokens)": (
                    _per_model("min", of("kv_pool_headroom_tokens")),
                    "locale",
                    BELOW_ZERO_IS_BAD,
                ),
                "Failed preflight checks": (
                    "sum by (deployment, model) "
                    f"({_per_model('max', of('preflight', FAILS), 'check')})",
                    "none",
                    ANY_IS_BAD,
                ),
            },
        ),
    ]
    history = [
        states(
            "State of each model",
            "The gravest condition that any agent gives it.",
            "{{deployment}} {{model}}",
            _gravest("model_condition", "condition", _CONDITIONS),
            _names(_CONDITIONS),
        ),
        states(
            "What becomes of each fault",
            "On the engine where it is worst. `kvwatch status` says why.",
            "{{deployment}} {{model}} {{fault}}",
            _gravest("model_protection", "level", _LEVELS, "fault"),
            _names(_LEVELS),
        ),
        graph(
            "Findings",
            "New findings of all models. Each rank that sees a fault reports it.",
            "none",
            {"{{kind}}": f"sum by (kind) ({increase('findings_total', scope=AGENT)})"},
        ),
        graph(
            "Handoffs",
            "Each request once, whatever its ranks. Only `verified` had every check.",
            "reqps",
            {"{{result}}": f"sum by (result) ({rate('handoffs_total')})"},
        ),
        graph(
            "Actions",
            "How many nodes have each action in each state, while a model is out or returning.",
            "none",
            {"{{action}} {{state}}": f"sum by (action, state) ({of('action_state')}) > 0"},
            24,
        ),
    ]
    itself = [
        graph(
            "Agents by mode",
            "During a rollout, these move from observe through block to enforce.",
            "none",
            {"{{mode}}": f"sum by (mode) ({of('mode', scope=AGENT)})"},
            8,
        ),
        graph(
            "Paging",
            "Events in the outbox, and attempts to send them.",
            "none",
            {
                "waiting": f"sum({of('outbox_depth', scope=AGENT)})",
                "{{result}}": f"sum by (result) ({increase('page_attempts_total', scope=AGENT)})",
            },
            8,
        ),
        graph(
            "Lost events and hook errors",
            "Either one means that a leak could have passed unseen.",
            "none",
            {
                "lost events": f"sum({increase('lost_events_total')})",
                "hook errors": f"sum({increase('hook_errors_total')})",
            },
            8,
        ),
    ]
    return frame("Fleet", __doc__, {"Now": now, "History": history, "kvwatch itself": itself})
