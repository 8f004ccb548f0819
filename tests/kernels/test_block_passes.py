"""The kernel that reads a pass of vLLM's against its twin, under the interpreter."""

import dataclasses

import pytest

from kvwatch.detectors.device import block_readers, streams
from tests.rig import kernels
from tests.rig.block_passes import PAGE_SIZE, as_lists, drawn


def _reader(given):
    return block_readers.reader_for(given, PAGE_SIZE, streams.Bridge())


@pytest.mark.parametrize("shape", [(1, 1, 1), (20, 20, 2), (3, 1022, 1024), (3, 2050, 1500)])
@pytest.mark.parametrize("most_entries", [block_readers.MOST_ENTRIES, 0])
def test_one_launch_gives_what_the_twin_does(monkeypatch, shape, most_entries):
    given = drawn(*shape)
    for module in (block_readers, kernels.modules()[2]):
        monkeypatch.setattr(module, "MOST_ENTRIES", most_entries)
    wanted = as_lists(_reader(given).read(given))

    with kernels.interpreted() as log:
        reader = _reader(given)
        log.launches.clear()
        with kernels.TorchLaunches(log):
            reading = reader.read(given)

    assert as_lists(reading) == wanted
    assert (wanted[1] is None) == (not most_entries)
    assert (log.launches, len(log.forms)) == (["_read_blocks"], 1)


@pytest.mark.parametrize("name", ["table", "lengths", "starts", "token_ids", "positions", "slots"])
def test_it_is_not_launched_on_an_input_that_is_too_short(name):
    given = drawn(4, 4, 2)
    short = dataclasses.replace(given, **{name: getattr(given, name)[: 3 + (name == "starts")]})

    with kernels.interpreted(), pytest.raises(ValueError, match="shorter than the pass"):
        _reader(given).read(short)
