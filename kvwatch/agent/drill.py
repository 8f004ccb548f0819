"""Walks the path of a leak on every node, out to PagerDuty and back, and disables nothing."""

import concurrent.futures
import datetime
import hashlib
import hmac
import json
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import httpx

from kvwatch.agent.actions.base import CONFIRMED, FAILED, SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.comeback import RefusalError
from kvwatch.agent.fleet.base import Message
from kvwatch.agent.history import Event
from kvwatch.agent.identity import new_id
from kvwatch.agent.paging import problems
from kvwatch.agent.paging.problems import Problem, Severity
from kvwatch.agent.settings.values import tls_context
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.agent.wire import changed
from kvwatch.core.findings import Finding, Kind
from kvwatch.survey.transport import Bounded, cause

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

# Who a drill can be heard from: itself by each of the three routes, or a person.
NOTE, BUTTON, ALERT, RESPONDER = "pagerduty_note", "pagerduty_button", "alertmanager", "responder"
ALERT_LABEL = "kvwatch_drill"
_NODES_S = 30.0
_PAGE_S = 30.0
_ECHO_S = 10.0
_LATE_S = 3.0


class Drills:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._one_at_a_time = threading.Lock()
        self._id: str | None = None
        self._page: Problem | None = None
        self._heard: set[str] = set()

    def page_keys(self) -> set[str]:
        return {page.key} if (page := self._page) else set()

    def run(self, model: str, by: str, severity: Severity, wait_s: float) -> dict[str, Any]:
        agent = self._agent
        if not self._one_at_a_time.acquire(blocking=False):
            raise RefusalError("another drill is running on this agent")
        try:
            drill = self._id = new_id()
            self._heard = set()
            answers = agent.fleet.ask("drill", {"model": model, "id": drill}, _NODES_S)
            steps = [step | {"node": a["node"]} for a in answers.given for step in a["steps"]]
            for node in answers.missing:
                state = SKIPPED if node["state"] == "left" else FAILED
                steps.append(_step("answer", Outcome(node["why"], state)) | {"node": node["node"]})
            own = {"page": self._trigger(model, drill, severity), **self._echo(model, drill)}
            if wait_s:
                is_heard = _wait(lambda: RESPONDER in self._heard, wait_s)
                own[RESPONDER] = _outcome(is_heard, "a note or the button", "nothing came in time")
            if own["page"].state == CONFIRMED:
                own["resolve"] = self._resolve()
            steps += [_step(name, found) | {"node": agent.node.name} for name, found in own.items()]
        finally:
            self._id = self._page = None
            self._one_at_a_time.release()
        passed = all(step["state"] != FAILED for step in steps)
        verdict = "passed" if passed else "failed"
        agent.record(Event(agent.clock(), "drill", model, agent.node.name, by, verdict))
        return {"id": drill, "model": model, "passed": passed, "steps": steps}

    def answer(self, question: Message) -> Message:
        """This node's part."""
        agent, model = self._agent, question["model"]
        leak = Finding(kind=Kind.CANARY_LEAK, detail="a drill", model=model, node=agent.node.name)
        decision = agent.policy.decide(leak, agent.mode_of(model))
        verdict = f"in {decision.mode.value} mode, the action for a leak is {decision.action.value}"
        problem = agent.triage.storage_problem
        try:
            agent.store.add_event(
                Event(agent.clock(), "rehearsal", model, agent.node.name, "kvwatch", question["id"])
            )
        except STORAGE_ERRORS as error:
            problem = str(error)

        def rehearse(action: Action) -> Message:
            try:
                return _step(action.name, action.rehearse(model, question["id"]))
            except ActionError as error:
                return _step(action.name, Outcome(str(error), FAILED))

        with concurrent.futures.ThreadPoolExecutor(len(agent.actions.actions)) as pool:
            actions = list(pool.map(rehearse, agent.actions.actions))
        stored = _outcome(not problem, "the database took a record", str(problem))
        return {"steps": [_step("policy", Outcome(verdict)), _step("store", stored), *actions]}

    def hear(self, drill: str, source: str) -> None:
        """A webhook names a drill, which another agent may be running."""
        question = {"id": drill, "source": source}
        if drill == self._id:
            self.note(question)
        else:
            self._agent.actions.spawn(lambda: self._relay(question))

    def note(self, question: Message) -> Message:
        if question["id"] == self._id:
            self._heard.add(question["source"])
        return {}

    def _relay(self, question: Message) -> None:
        self._agent.fleet.ask("drill_heard", question, _LATE_S)

    def _trigger(self, model: str, drill: str, severity: Severity) -> Outcome:
        agent = self._agent
        if not agent.config.pagerduty.routing_key:
            return Outcome("no routing key is set", SKIPPED)
        summary = "this is a test. A note `kvwatch disable` here, or the button, disables nothing"
        problem = agent.pager.problem(problems.DRILL, model, summary, part=drill)
        with agent.intake.lock:
            self._page = problem = changed(problem, severity=severity)
            agent.pager.page(problem)
        return self._await_page(problem.key, "triggered")

    def _resolve(self) -> Outcome:
        (key,), self._page = self.page_keys(), None
        return self._await_page(key, "resolved")

    def _await_page(self, key: str, field: str) -> Outcome:
        outbox = self._agent.outbox

        def is_done() -> bool:
            return getattr(outbox.get(key), field, None) is not None

        _wait(lambda: is_done() or outbox.is_rejected(key), _PAGE_S)
        return _outcome(
            is_done(), f"PagerDuty took {key}", outbox.failure(key) or "not sent in time"
        )

    def _echo(self, model: str, drill: str) -> dict[str, Outcome]:
        """Sends each kind of inbound webhook to the address that their real senders use."""
        agent, secret = self._agent, self._agent.config.pagerduty.webhook_secret
        now = datetime.datetime.now(datetime.timezone.utc).isoformat()
        title = agent.pager.problem(problems.DRILL, model, part=drill).summary
        bearer = {"Authorization": f"Bearer {agent.keyring.for_disabling().token.decode()}"}
        pressed = {
            "id": drill,
            "event": "incident.custom",
            "created_on": now,
            "incident": {"title": title},
        }
        alert = {"status": "firing", "labels": {ALERT_LABEL: drill}, "startsAt": now}
        outcomes = {
            NOTE: Outcome("no webhook secret is set", SKIPPED),
            BUTTON: self._post(BUTTON, "pagerduty/action", {"messages": [pressed]}, bearer),
            ALERT: self._post(ALERT, "alertmanager/webhook", {"alerts": [alert]}, bearer),
        }
        if secret:
            data = {"content": "kvwatch disable", "incident": {"summary": title}}
            note = {
                "event": {
                    "id": drill,
                    "event_type": "incident.annotated",
                    "occurred_at": now,
                    "data": data,
                }
            }
            signed = hmac.new(secret.value.encode(), json.dumps(note).encode(), hashlib.sha256)
            signature = {"X-PagerDuty-Signature": f"v1={signed.hexdigest()}"}
            outcomes[NOTE] = self._post(NOTE, "pagerduty/webhook", note, signature)
        return outcomes

    def _post(self, source: str, route: str, body: Message, headers: dict[str, str]) -> Outcome:
        public = self._agent.config.url
        url = f"{public or self._agent.own_address()}/v1/{route}"
        # Its own port needs no proof of identity, and its certificate is for another name.
        transport = Bounded(httpx.HTTPTransport(verify=tls_context(None) if public else False))
        headers = headers | {"Content-Type": "application/json"}
        try:
            with httpx.Client(transport=transport, timeout=_ECHO_S) as client:
                response = client.post(url, content=json.dumps(body).encode(), headers=headers)
        except httpx.HTTPError as error:
            return Outcome(f"cannot reach {url}: {cause(error)}", FAILED)
        if not response.is_success:
            return Outcome(f"{url} answered {response.status_code}", FAILED)
        is_heard = _wait(lambda: source in self._heard, _LATE_S)
        return _outcome(
            is_heard, f"it came in through {url}", f"{url} leads to no agent of this fleet"
        )


def _step(name: str, outcome: Outcome) -> Message:
    return {"step": name, "state": outcome.state, "detail": outcome.detail}


def _outcome(holds: bool, if_so: str, if_not: str) -> Outcome:
    return Outcome(if_so) if holds else Outcome(if_not, FAILED)


def _wait(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
