"""Works out what an incident is about from its title, which is all that a note's event carries."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from kvwatch.agent.model import model_names, problems
from kvwatch.agent.model.blind import UNKNOWN_MODEL
from kvwatch.agent.model.policy import LEAK

# PagerDuty's limit.
_MAX_CHARS = 1024
_MODEL, _DEPLOYMENT = "(?P<model>.+)", "(?P<deployment>.+)"
_CLASS = "|".join(name for name in problems.CLASSES if name != LEAK)
# The summaries in alerts/rules.yml. Only these say which deployment is meant: a person's "in
# production" need not be its name.
_ALERTS = [
    re.compile(rf"(?:\[.*?\] )?{summary}")
    for summary in (
        f"KV cache crossed between requests on {_MODEL} in {_DEPLOYMENT}",
        f"{_MODEL} is disabled in {_DEPLOYMENT}",
        rf"The action .+? has failed for {_MODEL} in {_DEPLOYMENT}",
        f"A preflight check fails for {_MODEL} in {_DEPLOYMENT}",
        f"kvwatch cannot see all of {_MODEL} in {_DEPLOYMENT}",
        f"The canary of {_MODEL} in {_DEPLOYMENT} is overdue",
        f"(?:{_CLASS})(?: on {_MODEL})? in {_DEPLOYMENT}",
        f"The agents of {_DEPLOYMENT} cannot reach PagerDuty",
    )
]
# What a responder may add to a title, after the deployment's name.
_REMARK = r"(?:\.$|[.,:;!] .*| [-\u2013\u2014|(\[].*)?"
# Alertmanager's default title: the values of the alert's labels, of which one is its deployment.
_LABELS = re.compile(r"\[FIRING:\d+\](?P<before>.*?)\bKvwatch[A-Z]\w+(?P<after>.*)")
_SEVERITIES = {"critical", "error", "warning"}


@dataclass(frozen=True)
class Subject:
    # More than one if the title is ambiguous.
    models: list[str] = field(default_factory=list)
    is_foreign: bool = False
    drill: str | None = None


def subject(
    title: str, keys: str, deployment: str, served: Collection[str], latched: Collection[str]
) -> Subject:
    """A name that was only ever `latched` counts where kvwatch or its alerts wrote it."""
    title, known = title[:_MAX_CHARS].strip(), {*served, *latched} - {UNKNOWN_MODEL}
    if reference := problems.reference_in(f"{title} {keys}"):
        return Subject(
            [model for model in known if problems.digest(model) == reference.model],
            reference.deployment != problems.digest(deployment, 8),
            reference.drill,
        )
    for pattern in _ALERTS:
        if alert := pattern.fullmatch(title):
            model = alert.groupdict().get("model")
            # A deployment's own name may hold " in ".
            place = f"{model} in {alert['deployment']}" if model else alert["deployment"]
            if not (
                own := re.fullmatch(rf"(?:(.+?) in )??{re.escape(deployment)}{_REMARK}", place)
            ):
                return Subject(is_foreign=True)
            return Subject([own[1]] if own[1] in known else [])
    models = model_names.within(title, served)
    if labels := _LABELS.fullmatch(title):
        values = set(_values(f"{labels['before']} {labels['after']}"))
        others = values - _SEVERITIES - set(_values(" ".join(models)))
        if models and others and not values.issuperset(_values(deployment)):
            return Subject(is_foreign=True)
    return Subject(models)


def _values(text: str) -> list[str]:
    return re.findall(r"[^\s(),=]+", text)
