"""Copies of a model's state, merged in any order."""

import functools

from hypothesis import given
from hypothesis import strategies as st

from kvwatch.agent.model.state import Enable, ModelState, Trip

NODES = 3
_node = st.integers(0, NODES - 1)
# What happens, on which node, the node that it copies from, and what its clock says.
STEPS = st.lists(
    st.tuples(st.sampled_from(["disable", "enable", "copy"]), _node, _node, st.integers(0, 5)),
    max_size=20,
)


def tripped(node, serial, clock):
    trip = Trip(
        serial=serial, scope="model", node_id=node, node=node, since=clock, by="b", reason="r"
    )
    return ModelState(name="m", trips={node: trip})


def enabled(state, clock):
    fields = {"began": clock, "time": clock, "node": "n", "by": "b", "reason": "r", "forced": False}
    serial = state.enable.serial + 1 if state.enable else 1
    return state.enabled(state, Enable(serial=serial, outage=serial, **fields))


@given(STEPS, st.permutations(range(NODES)))
def test_a_model_is_out_exactly_when_a_disable_was_seen_by_no_enable(steps, order):
    copies, known = [ModelState(name="m")] * NODES, [set() for _ in range(NODES)]
    cleared = set()
    for serial, (what, node, source, clock) in enumerate(steps, 1):
        if what == "disable":
            copies[node] = copies[node].merge(tripped(str(node), serial, clock))
            known[node].add(serial)
        elif what == "enable":
            copies[node] = enabled(copies[node], clock)
            cleared |= known[node]
        else:
            copies[node] = copies[node].merge(ModelState.decode(copies[source].encode()))
            known[node] |= known[source]

    merged = functools.reduce(ModelState.merge, (copies[node] for node in order))

    assert merged.is_out_everywhere == bool(set().union(*known) - cleared)
    assert merged == functools.reduce(ModelState.merge, copies)
    assert all(merged.merge(copy) == merged for copy in copies)


def test_a_flood_of_disables_stays_small_and_the_newest_still_beats_an_enable():
    flood = {str(n): tripped(str(n), 1, n).trips[str(n)] for n in range(300)}
    state = ModelState(name="m").merge(ModelState(name="m", trips=flood))
    late = state.merge(tripped("late", 1, 1000))

    assert len(late.trips) == len(state.trips) == 200
    assert list(late.merge(enabled(state, 2000)).trips) == ["late"]
