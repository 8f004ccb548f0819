"""The events of handoff.pml, on three nodes with the real hooks.

SGLang's part is played here and by the rig. Every verdict comes from the hooks, and a leak is
judged by the words that a step reads.
"""

from dataclasses import dataclass

from kvwatch.core.control import Mode
from kvwatch.core.reports import Total
from kvwatch.detectors.interface import GRACE_S
from kvwatch.engine_hooks.sglang.transports import FAILED, SUCCESS
from spec.handoff import SWEEP_ROUNDS, WATCH_S
from tests.rig.parts import Request
from tests.spec.nodes import PAGE_SIZE, PROMPT_TOKENS, SWEEP_PAGES, Decode, Prefill, request
from tests.unit.samples import Clock

KINDS = {
    *("unwritten_pages", "mispaired_request", "request_mismatch"),
    *("checksum_mismatch", "late_write", "unsafe_release", "foreign_page"),
}
_STAGES = ("NEW", "RESERVED", "HELD", "ADMITTED", "RUNNING", "ENDED", "FAILED")
_ALL = slice(None)
# Layers and tokens, in the prompt's part of any page. A sample reads these tokens in layer 0 alone.
_EXTENTS = {"WHOLE_PAGE": (_ALL, _ALL), "ONE_TOKEN": (_ALL, 3), "FEW_WORDS": (1, slice(3, 5))}
_FIRST_PAUSE_S = GRACE_S / 200


@dataclass
class Outcome:
    """What has become of one request."""

    stage: str
    served: bool
    leaks: int
    found: set[str]
    blocked: bool
    unsafe: bool


class Handoff:
    """One request, as decode has it. It is its own receiver and transport manager."""

    abort_notified = acknowledged = is_rebootstrap = False
    bootstrap_infos = ({},)

    def __init__(self, customer, tokens, **prefill):
        self.customer, self.req = customer, request(customer, tokens)
        self.prefill = Prefill(customer, tokens, **prefill)
        self.kv_receiver = self.kv_mgr = self
        self.bootstrap_room = self.req.bootstrap_room
        self.pages, self.metadata_buffer_index = [], None
        self.stage, self.tokens, self.leaks, self.unsafe = "NEW", 0, 0, False

    @property
    def offered(self):
        """The pages of its prompt. The other, if any, stays free until its first step."""
        return self.pages[: -(-len(self.req.origin_input_ids) // PAGE_SIZE)]

    def is_abort_release_safe(self, _room, _acks):
        return self.acknowledged

    def record_failure(self, _room, _text):
        pass


class Engines:
    def __init__(self, constants, settings):
        self._constants, self._settings = constants, settings
        self._round = SWEEP_PAGES * settings["every"]
        self._clock, self._pause = Clock(), _FIRST_PAUSE_S
        mode = self._name(settings["mode"], ("OFF", "OBSERVE", "ENFORCE"))
        checksum = self._name(settings["checksum"], ("OFF", "SAMPLED", "FULL")).lower()
        stamps = self._name(settings["stamps"], ("NOTHING", "COUNT", "DIGEST"))
        self.decode = Decode(
            self._round * SWEEP_ROUNDS,
            self._clock,
            mode=None if mode == "OFF" else Mode[mode],
            checksum=checksum,
            deferred_release=settings["aborts"] != constants["AT_ONCE"],
            watches=settings["watches"],
        )
        prefill = {
            "hooked": mode != "OFF" and stamps != "NOTHING",
            "checksum": checksum if stamps == "DIGEST" else "off",
        }
        # A ledger is slow to build, so prefill has one only where it may lose a page.
        tracks = prefill["hooked"] and settings["tracks"] and settings["loses"]
        self.handoffs = [
            Handoff(1, PROMPT_TOKENS, tracks=False, **prefill),
            Handoff(
                2, PAGE_SIZE if settings["aligned"] else PROMPT_TOKENS, tracks=tracks, **prefill
            ),
        ]
        # The other traffic, on a page that the model does not have.
        self._bystander = Request("bystander", [5], [1] * PAGE_SIZE)
        self._bystander.bootstrap_room = self._bystander.bootstrap_host = None
        self.decode.give_next([self._round])
        self.decode.receive(self._bystander)

    # Prefill and the wire

    def reject(self, r, by_the_caller):
        self.handoffs[r].prefill.reject(too_long=not by_the_caller)

    def lose(self, r, _):
        is_released = self._settings["loses"] == self._constants["RELEASED"]
        self.handoffs[r].prefill.lose(is_released=is_released)

    def send(self, r, _):
        handoff = self.handoffs[r]
        handoff.prefill.send(handoff.offered, handoff.metadata_buffer_index)

    def land(self, r, part):
        handoff = self.handoffs[r]
        if part == self._constants["ROW"]:
            for name, rows in vars(self.decode.metadata).items():
                rows[handoff.metadata_buffer_index] = getattr(handoff.prefill.metadata, name)[0]
            return
        is_stray = handoff.stage in ("ENDED", "FAILED")
        extent = self._name(self._settings["extent"], _EXTENTS) if is_stray else "WHOLE_PAGE"
        words = _EXTENTS[extent]
        self.decode.pages[:, handoff.pages[part]][words] = handoff.prefill.pages[:, part][words]

    def done(self, _r, _):
        """It shows in each later poll."""

    def ack(self, r, _):
        self.handoffs[r].acknowledged = True

    # Decode

    def give(self, r, page):
        sweep_round, place = divmod(page, self._constants["PAGES"] // SWEEP_ROUNDS)
        self.handoffs[r].pages.append(1 + sweep_round * self._round + place)

    def reserve(self, r, row):
        handoff = self.handoffs[r]
        handoff.stage, handoff.metadata_buffer_index = "RESERVED", row
        self.decode.give_next(handoff.pages)
        self.decode.reserve(handoff.req)
        self.decode.offer(handoff, handoff.offered, row)

    def poll(self, r, _):
        # Decode doubles its pause between reads. A trace's polls together stay inside the grace.
        self._clock.now += self._pause
        self._pause *= 2
        handoff = self.handoffs[r]
        vote = self.decode.vote(SUCCESS, handoff)
        if vote == SUCCESS and self._row(handoff)[0] == handoff.bootstrap_room:
            handoff.stage = "ADMITTED"
            self._row(handoff).zero_()
        elif vote in (SUCCESS, FAILED):
            self.release(r, 0)

    def abort(self, r, _):
        handoff = self.handoffs[r]
        handoff.stage, handoff.abort_notified = "HELD", True
        self.decode.vote(FAILED, handoff)

    def release(self, r, _):
        handoff, before = self.handoffs[r], self._unsafe_releases()
        self.decode.release(handoff.req, insert=False)
        handoff.stage, handoff.unsafe = "FAILED", self._unsafe_releases() > before
        self._row(handoff).zero_()

    time_out = release

    def wait(self, *_):
        self._clock.now += GRACE_S + _FIRST_PAUSE_S
        self._pause = _FIRST_PAUSE_S

    def expire(self, *_):
        self._clock.now += WATCH_S - GRACE_S
        self.wait()

    def join(self, r, _):
        handoff = self.handoffs[r]
        self.decode.join(handoff.req)
        # The first token is prefill's, and came in the row.
        handoff.stage, handoff.req.send_token_offset = "RUNNING", 1

    def launch(self, *_):
        for handoff in self._running():
            if handoff.req.kv.kv_committed_len == PAGE_SIZE:
                self.decode.give_next(handoff.pages[1:])
        self.decode.step()
        for handoff in self._running():
            self.decode.store(handoff.req, handoff.customer)

    def result(self, ending, _):
        running = self._running()
        foreign = [self.decode.reads_foreign_words(h.req, h.customer) for h in running]
        for r, handoff in enumerate(self.handoffs):
            if ending >> r & 1:
                del handoff.req.answer[len(handoff.req.output_ids) + 2 :]
        self.decode.finish_step()
        for handoff, is_foreign in zip(running, foreign, strict=True):
            req = handoff.req
            before, handoff.tokens = handoff.tokens, req.send_token_offset - 1
            handoff.leaks += is_foreign and handoff.tokens > before
            if req.finished():
                handoff.stage = "ENDED" if req.finished_reason == "length" else "FAILED"

    def idle(self, *_):
        self.decode.drain()

    # The comparison

    def observe(self):
        nodes = [self.decode, *(handoff.prefill for handoff in self.handoffs)]
        blind = [f.detail for node in nodes for f in node.reporter.findings if f.kind == "blind"]
        assert not blind, blind
        assert not any(node.reporter.counters().hook_errors for node in nodes)
        named = {finding.request_id for finding in self.decode.findings}
        assert named <= {handoff.req.rid for handoff in self.handoffs}
        assert not self._bystander.finished()
        assert not any(h.prefill.reporter.findings for h in self.handoffs if not h.prefill.has_lost)
        return [self._outcome(handoff) for handoff in self.handoffs]

    def expect(self, state):
        def outcome(stage, served, leaks, found, blocked, unsafe):
            kinds = {kind for kind in KINDS if found & self._constants[kind.upper()]}
            stage = self._name(stage, _STAGES)
            return Outcome(stage, bool(served), leaks, kinds, bool(blocked), bool(unsafe))

        return [outcome(*state[:6]), outcome(*state[6:])]

    def _outcome(self, handoff):
        findings = [f for f in self.decode.findings if f.request_id == handoff.req.rid]
        return Outcome(
            handoff.stage,
            handoff.tokens > 0,
            min(handoff.leaks, self._settings["limit"] + 1),
            {finding.kind for finding in findings},
            any(getattr(finding, "blocked", False) for finding in findings),
            handoff.unsafe,
        )

    def _running(self):
        return [handoff for handoff in self.handoffs if handoff.stage == "RUNNING"]

    def _name(self, value, names):
        return next(name for name in names if self._constants[name] == value)

    def _row(self, handoff):
        return self.decode.metadata.bootstrap_room[handoff.metadata_buffer_index]

    def _unsafe_releases(self):
        return self.decode.reporter.counters().totals.get(Total.UNSAFE_RELEASES.value, 0)
