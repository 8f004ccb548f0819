"""Questions to every node, carried by the store, so that agents need not reach each other."""

import contextlib
import json
import random
import threading
import time
import zlib
from collections.abc import Callable, Mapping

from kvwatch.agent.fleet.base import Answerer, Answers, Message
from kvwatch.agent.fleet.cache import Cache
from kvwatch.agent.fleet.leases import Membership
from kvwatch.agent.fleet.store import StoreError
from kvwatch.agent.model.members import LEFT, LIVE, LOST
from kvwatch.agent.model.node import new_id
from kvwatch.agent.model.wire import Record
from kvwatch.core import records
from kvwatch.core.messages import FormatError, log

FOLDER = "questions/"
# Each look fetches all the answers so far.
_LOOKS_A_ROUND = 10
_ANSWER_TRIES = 5
_RETRY_S = (0.25, 0.75)
_MAX_ANSWER_BYTES = 64 << 20
_WHY = {LIVE: "it did not answer in time", LEFT: "its agent has stopped", LOST: "its agent is lost"}


class _Question(Record):
    asker: str
    topic: str
    body: Message


class FleetRpc:
    def __init__(
        self,
        cache: Cache,
        answers_prefix: str,
        membership: Membership,
        store_name: str,
        poll_s: float,
    ) -> None:
        self._cache = cache
        # Outside the mirror, because only the asker needs them.
        self._answers = answers_prefix
        self._membership = membership
        self._node = membership.node
        self._unreachable = f"{store_name} is unreachable"
        self._poll_s = poll_s
        self._heard: set[str] = set()
        self._asking: set[str] = set()

    def ask(
        self, topic: str, body: Message, timeout_s: float, own: Callable[[], Answers]
    ) -> Answers:
        name, peers = FOLDER + new_id(), self._membership.peers()
        store, folder = self._cache.store, self._answers_to(name)
        round_s, given = self._membership.round_s(), dict[str, Message]()
        deadline = time.monotonic() + round_s + timeout_s
        awaited = {peer.member.id for peer in peers if peer.state == LIVE}
        problem, answers = self._cache.problem, None
        if awaited and not problem:
            question = _Question(asker=self._node.id, topic=topic, body=body)
            self._asking.add(name)
            try:
                self._cache.put(name, question, self._membership.lease)
                try:
                    answers = own()
                    is_late = False
                    # It looks once more after the deadline, which its own answer may have passed.
                    while awaited - given.keys() and not is_late:
                        time.sleep(max(self._poll_s, round_s / _LOOKS_A_ROUND))
                        is_late = time.monotonic() >= deadline
                        for entry in store.read(folder)[0]:
                            if (node := entry.key.removeprefix(folder)) not in given:
                                given[node] = _unpack(entry.value or b"")
                finally:
                    try:
                        self._cache.delete(name)
                    finally:
                        store.delete_under(folder)
            except StoreError as error:
                problem = str(error)
            finally:
                self._asking.discard(name)
        answers = answers or own()
        for peer in peers:
            member, why = peer.member, self._unreachable if problem else _WHY[peer.state]
            answer = given.get(member.id, {"error": why})
            if "error" in answer:
                answers.missing.append(
                    {"node": member.name, "state": peer.state, "why": answer["error"]}
                )
            else:
                answers.given.append(answer | {"node_id": member.id, "node": member.name})
        if problem and not peers:
            answers.missing.append(
                {"node": "every other node", "state": LOST, "why": self._unreachable}
            )
        return answers

    def hear(self, name: str, answerers: Mapping[str, Answerer]) -> None:
        entry, question = self._cache.entry(name), self._cache.read(name, _Question)
        if entry is None:
            self._heard.discard(name)
        elif question and question.asker != self._node.id and name not in self._heard:
            self._heard.add(name)
            threading.Thread(
                target=self._reply, args=(name, question, answerers), daemon=True
            ).start()

    def withdraw(self) -> None:
        """Deletes the questions that a failed call of this node left, so that their answers go."""
        for name in self._cache.under(FOLDER):
            question = self._cache.read(name, _Question)
            if question and question.asker == self._node.id and name not in self._asking:
                self._cache.delete(name)

    def _answers_to(self, name: str) -> str:
        return f"{self._answers}{name.removeprefix(FOLDER)}/"

    def _reply(self, name: str, question: _Question, answerers: Mapping[str, Answerer]) -> None:
        if turn_s := self._membership.turn_s():
            time.sleep(turn_s)
        try:
            answer = answerers[question.topic](question.body)
        except Exception as error:
            log.exception("Could not answer a question about %r", question.topic)
            answer = {"error": f"it failed with {type(error).__name__}"}
        content = zlib.compress(json.dumps({"format": records.FORMAT_VERSION, **answer}).encode())
        store, key = self._cache.store, self._answers_to(name) + self._node.id
        for _ in range(_ANSWER_TRIES):
            try:
                store.put(key, content, self._membership.lease)
                break
            except StoreError:
                time.sleep(random.uniform(*_RETRY_S))
                if self._cache.entry(name) is None:
                    break
        if self._cache.entry(name) is None:  # too late: the asker will not delete it
            with contextlib.suppress(StoreError):
                store.delete(key)


def _unpack(content: bytes) -> Message:
    try:
        return records.decode(zlib.decompressobj().decompress(content, _MAX_ANSWER_BYTES))
    except (zlib.error, FormatError) as error:
        return {"error": f"its answer is unreadable: {error}"}
