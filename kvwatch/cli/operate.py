"""The commands that operate a running agent."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from kvwatch.agent import summary
from kvwatch.cli import agent_client, output
from kvwatch.core.errors import InputError
from kvwatch.core.findings import Kind
from kvwatch.core.modes import Mode

_DEFAULT_AGENT = "http://127.0.0.1:19710"
_Agent = Annotated[str, typer.Option(metavar="URL", envvar="KVWATCH_AGENT", help="The agent.")]
_TokenFile = Annotated[
    Path | None, typer.Option(help="Default: KVWATCH_TOKEN, then the token in KVWATCH_DIR.")
]
_Model = Annotated[str, typer.Argument(help="The served model name.")]
_Reason = Annotated[str, typer.Option(help="Why. It is kept in the switch's history.")]


def status(agent: _Agent = _DEFAULT_AGENT, as_json: output.AsJson = False) -> None:
    """Show each model's state, what is watched, and recent incidents."""
    now = agent_client.read(agent, "/v1/status")
    if as_json:
        output.as_json(now)
        return
    output.say(summary.headline(now))
    for section in summary.sections(now):
        if section.rows:
            output.table(section.columns, section.rows)
        else:
            output.say(section.if_empty)


def findings(
    kind: Annotated[Kind | None, typer.Option(metavar="KIND", help="Only this kind.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    limit: Annotated[int, typer.Option(help="How many, up to 1000.")] = 50,
    before: Annotated[int | None, typer.Option(help="Continue from an earlier page.")] = None,
    agent: _Agent = _DEFAULT_AGENT,
    as_json: output.AsJson = False,
) -> None:
    """List findings, newest first."""
    query = {"kind": kind and kind.value, "model": model, "limit": limit, "before": before}
    page = agent_client.read(agent, "/v1/findings", **query)
    if as_json:
        output.as_json(page)
    elif not page["findings"]:
        output.say("No findings.")
    else:
        columns = ["Time", "Incident", "Kind", "Model", "Request", "Blocked", "Action", "Detail"]
        output.table(columns, map(_finding_row, page["findings"]))
        if page["next"]:
            output.say(f"There are more: add --before {page['next']}")


def _finding_row(finding: dict[str, Any]) -> list[object]:
    action = finding["action"]
    if action != finding["action_if_enforced"]:
        action += f" (enforce: {finding['action_if_enforced']})"
    return [
        summary.moment(finding["time"]),
        *(finding[name] for name in ("incident", "kind", "model")),
        finding["request_id"] or "",
        "yes" if finding["blocked"] else "no",
        action,
        finding["detail"],
    ]


def mode(
    new: Annotated[Mode | None, typer.Argument(help="Leave it out to see the mode.")] = None,
    agent: _Agent = _DEFAULT_AGENT,
    token_file: _TokenFile = None,
    as_json: output.AsJson = False,
) -> None:
    """Show or set the mode. Engines follow it without a restart."""
    if new is None:
        current = agent_client.read(agent, "/v1/status")["mode"]
    else:
        current = agent_client.change(agent, "/v1/mode", token_file, mode=new.value)["mode"]
    if as_json:
        output.as_json({"mode": current})
    else:
        output.say(current)


def disable(
    model: _Model,
    reason: _Reason,
    agent: _Agent = _DEFAULT_AGENT,
    token_file: _TokenFile = None,
    as_json: output.AsJson = False,
) -> None:
    """Take a model out of service on the agent's node, until someone enables it."""
    state = agent_client.change(agent, _route(model, "disable"), token_file, reason=reason)
    _show_switch(state, as_json)
    if not state["hooked_ranks"]:
        output.note(
            f"Warning: no hooks report on {model} at this agent, so only /readyz refuses it."
            " Check the name with `kvwatch status`."
        )


def enable(
    model: _Model,
    reason: _Reason,
    force: Annotated[bool, typer.Option("--force", help="Record this as an override.")] = False,
    agent: _Agent = _DEFAULT_AGENT,
    token_file: _TokenFile = None,
    as_json: output.AsJson = False,
) -> None:
    """Return a model to service. It does not check that the fault is mended."""
    route = _route(model, "enable")
    _show_switch(agent_client.change(agent, route, token_file, reason=reason, force=force), as_json)


def _route(model: str, action: str) -> str:
    if not (model and model.isprintable()):
        raise InputError("the model name must be printable, and not empty")
    return f"/v1/models/{quote(model, safe='').replace('.', '%2E')}/{action}"


def _show_switch(state: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.as_json(state)
    else:
        output.say(
            f"{state['name']} {'is now' if state['changed'] else 'was already'} {state['state']}."
        )


COMMANDS = (status, findings, mode, disable, enable)
