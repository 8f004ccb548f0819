"""Random histories of healthy traffic with at most one fault, judged by the rig's own reference."""

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.rig.parts import Pool, Request
from tests.rig.scheduler import Scheduler

PAGES = 48
# Few prompts, so that they share prefixes.
_PROMPTS = st.builds(
    lambda head, repeats, tail: [head] * repeats + tail,
    st.integers(1, 2),
    st.integers(1, 9),
    st.lists(st.integers(1, 2), max_size=3),
)
_PICK = st.integers(0, 99)


class Histories(RuleBasedStateMachine):
    """A subclass gives `make_allocator(page_size, pool, sorts)`."""

    @initialize(
        page_size=st.sampled_from([1, 4]),
        sorts=st.booleans(),
        sharing=st.booleans(),
        overlap=st.booleans(),
        drafts=st.sampled_from([0, 2]),
        scrub=st.booleans(),
        healthy_steps=st.sampled_from([0, 3, 8, 1000]),
    )
    def start(self, page_size, sorts, healthy_steps, **options):
        self.allocator = self.make_allocator(page_size, Pool(PAGES, page_size), sorts)
        self.engine = Scheduler(self.allocator, **options)
        self.requests, self.retracted = [], []
        self.healthy_steps = healthy_steps
        # The fault, the kinds of finding that it may lead to, and the one that it must.
        self.fault, self.allowed, self.required = None, set(), None
        # Only a request that has had one of these pages may be failed. None allows any.
        self.spoilt_pages = set()

    @rule(
        prompt=_PROMPTS,
        answer=st.lists(st.integers(1, 2), min_size=3, max_size=12),
        salt=st.sampled_from([None, "a"]),
        chunk=st.sampled_from([4, 99, None]),
    )
    def arrive(self, prompt, answer, salt, chunk):
        if len(self.engine.running) < 4 and self.engine.has_room(len(prompt)):
            self.requests.append(req := Request(f"r{len(self.requests)}", prompt, answer, salt))
            self.engine.admit(req, chunk) if chunk else self.engine.receive(req)

    @rule(steps=st.integers(1, 5))
    def decode(self, steps):
        for _ in range(steps):
            while not self.engine.has_room(0) and self.engine.running:
                self.retract(0)
            self.engine.step()

    @precondition(lambda self: self.engine.running)
    @rule(pick=_PICK)
    def retract(self, pick):
        req = self.engine.running[pick % len(self.engine.running)]
        self.engine.retract(req)
        self.retracted += [req] * req.is_retracted

    @precondition(lambda self: self.retracted and len(self.engine.running) < 4)
    @rule()
    def resume(self):
        if self.engine.has_room(24):
            self.engine.admit(self.retracted.pop(), 4)

    @rule()
    def evict(self):
        self.engine.tree_cache.evict(None)

    @precondition(lambda self: not self.engine.running)
    @rule()
    def flush(self):
        self.engine.drain()
        self.engine.tree_cache.nodes.clear()
        self.allocator.clear()

    def may_strike(self):
        return self.fault is None and self.engine.ledger.step >= self.healthy_steps

    @precondition(lambda self: self.may_strike() and self.engine.running)
    @rule(pick=_PICK, page=_PICK)
    def free_a_live_page(self, pick, page):
        pages = self.pages_of(self.engine.running[pick % len(self.engine.running)])
        self.strike("free", pages[page % len(pages)], {"foreign_page", "double_free"})

    @precondition(lambda self: self.may_strike() and self.engine.tree_cache.nodes)
    @rule(pick=_PICK)
    def free_a_cached_page(self, pick):
        nodes = list(self.engine.tree_cache.nodes.values())
        page = int(nodes[pick % len(nodes)].slots[0]) // self.allocator.page_size
        self.strike("free", page, {"foreign_page", "double_free"})

    @precondition(lambda self: self.may_strike() and self.allocator.available_size())
    @rule()
    def free_a_page_twice(self):
        self.required = "double_free"
        self.strike(
            "twice",
            int(self.engine.kv.tracker.pool.free_pages()[0]),
            {"double_free", "foreign_page"},
        )

    @precondition(may_strike)
    @rule(drops_salt=st.booleans())
    def spoil_the_caches_keys(self, drops_salt):
        self.fault, self.spoilt_pages = "keys", None
        self.allowed = {"cache_identity" if drops_salt else "request_mismatch"}
        cache = self.engine.tree_cache
        cache.key = lambda req, ids: (None, ids) if drops_salt else (req.cache_salt, len(ids))

    def strike(self, fault, page, allowed):
        # A freed page that is still in the cache may by then be another prompt's, or half written.
        self.fault, self.spoilt_pages = fault, {page}
        self.allowed = allowed | {
            "request_mismatch",
            "cache_identity",
            "unwritten_pages",
            "late_write",
        }
        size = self.allocator.page_size
        self.allocator.free(torch.arange(page * size, (page + 1) * size))

    def pages_of(self, req):
        size = self.allocator.page_size
        return (
            self.engine.rows[req.kv.req_pool_idx, : req.kv.kv_allocated_len : size] // size
        ).tolist()

    @invariant()
    def nothing_is_missed(self):
        assert self.engine.served_wrongly == set()

    @invariant()
    def no_finding_is_false(self):
        assert {finding.kind for finding in self.engine.findings} <= self.allowed
        for req in self.requests:
            if req.to_finish and self.spoilt_pages is not None:
                assert req.pages_read & self.spoilt_pages, "a bystander was failed"

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        while self.engine.running:
            self.decode(1)
        self.engine.drain()
        self.evict()
        self.engine.drain()
        self.nothing_is_missed()
        self.no_finding_is_false()
        assert self.required in (None, *(finding.kind for finding in self.engine.findings))
        named = {finding.request_id for finding in self.engine.findings if finding.blocked}
        assert {req.rid for req in self.requests if req.to_finish} == named
        assert sorted(self.engine.kv.tracker.pool.free_pages().tolist()) == list(
            range(1, PAGES + 1)
        )
