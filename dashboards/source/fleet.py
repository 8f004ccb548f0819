"""Is any model leaking, disabled or unwatched?"""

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
# Several agents may know of one engine, and its own is the first to miss it.
_UNWATCHED = f"sum by (deployment, model) (1 - {_per_model('min', of('engine_watched'), 'engine')})"
# A model that is known, and has no engine at all, is unwatched too.
_GAPS = f"({_UNWATCHED} or 0 * {_DISABLED} + 1)"


def build():
    now = [
        number("Leaking", "Models with an open leak.", f"sum({_LEAKING})", ANY_IS_BAD),
        number("Disabled", "Models that some node refuses.", f"sum({_DISABLED})", ANY_IS_BAD),
        number(
            "Unwatched",
            "Models with an engine whose hooks are missing, silent or cannot check, or with none.",
            f"sum({_GAPS} > bool 0)",
            ANY_WARNS,
        ),
        number(
            "Agents down",
            "Agents that Prometheus cannot scrape. The other panels know nothing of their nodes.",
            f"sum(1 - up{{{AGENT}}} and on (job) last_over_time({_INFO}[1d]))",
            ANY_IS_BAD,
        ),
        number(
            "Failed actions",
            "Actions that could not take a model out, or bring it back.",
            f"sum({of('action_state', _FAILED)} or 0 * {_INFO})",
            ANY_IS_BAD,
        ),
        number(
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
                "Unwatched engines": (_GAPS, "none", ANY_WARNS),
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
            "The gravest state that applies.",
            "{{deployment}} {{model}}",
            f"({_DISABLED} == 1) * 2 or ({_LEAKING} == 1) * 3 or clamp_max({_GAPS}, 1)",
            [
                ("serving", "green"),
                ("unwatched", "orange"),
                ("disabled", "red"),
                ("leaking", "purple"),
            ],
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
