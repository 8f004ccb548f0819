"""`kvwatch probe`."""

import contextlib
import dataclasses
import os
from typing import Annotated

import typer

from kvwatch.canary.rounds import DEFAULT_PLANT_TOKENS, Canary, Round, Verdict
from kvwatch.cli import output
from kvwatch.core.errors import InputError
from kvwatch.survey import live
from kvwatch.survey.client import Client, base_url
from kvwatch.survey.engines import Survey

_EXIT_STATUS = {Verdict.CLEAN: 0, Verdict.LEAK: 1, Verdict.ANOMALY: 1, Verdict.INCONCLUSIVE: 3}
_Urls = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="An engine that the router does not list.")
]


def probe(
    url: Annotated[str, typer.Argument(help="The router, or a single engine.")],
    model: Annotated[str | None, typer.Option(help="Needed if there are several.")] = None,
    prefill: _Urls = None,
    decode: _Urls = None,
    plant_tokens: Annotated[
        int, typer.Option(min=100, help="The most tokens to spend on planting.")
    ] = DEFAULT_PLANT_TOKENS,
    as_json: output.AsJson = False,
) -> None:
    """Run one canary round. Exits 0 if clean, 1 on a leak or anomaly, 3 if inconclusive."""
    url = base_url(url)
    named = [base_url(engine) for engine in (*(prefill or ()), *(decode or ()))]
    with contextlib.closing(Client(os.environ.get("KVWATCH_API_KEY"))) as client:
        survey = live.survey(client, url, named)
        for address, why in survey.unreadable.items():
            output.note(f"Cannot read the limits of {address}: {why}")
        model = _choose_model(model, survey)
        engines = [engine for engine in survey.engines if engine.model == model]
        canary = Canary(
            client, url, model, engines, plant_tokens=plant_tokens, progress=output.note
        )
        result = canary.run(list(survey.unreadable))
    if as_json:
        output.as_json(dataclasses.asdict(result))
    else:
        _show(result)
    raise typer.Exit(_EXIT_STATUS[result.verdict])


def _choose_model(wanted: str | None, survey: Survey) -> str:
    served = sorted({engine.model for engine in survey.engines})
    if not served:
        return wanted or ""
    if wanted is None and len(served) == 1:
        return served[0]
    if wanted is None or wanted not in served:
        raise InputError(f"--model must be one of: {', '.join(served)}")
    return wanted


def _show(result: Round) -> None:
    if result.probes:
        output.table(
            ["Tokens", "Against", "Verdict", "Outcome"],
            [
                (p.prompt_tokens, f"{p.side} {p.limit}", p.verdict.value, p.outcome)
                for p in result.probes
            ],
        )
    output.say(f"{result.verdict.value}: {result.detail} ({result.tokens_spent} tokens spent)")
