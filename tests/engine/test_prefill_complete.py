"""Decode allocates only once prefill is done, so prefill holds its chunks for another thread."""

import pytest

from kvwatch.core.folder import Folder
from kvwatch.engines import discovery
from kvwatch.engines.http import Client
from kvwatch.lab.cluster import LabSpec
from kvwatch.lab.models import Model
from tests.engine import traffic
from tests.engine.steering import SteeredLab


@pytest.mark.setups("1.0.1", ci=())
def test_held_chunks_are_counted_and_hashed(setup, tmp_path):
    flags = (
        "--disaggregation-decode-allocation-policy=prefill_complete",
        "--chunked-prefill-size=64",
    )
    with SteeredLab(
        LabSpec(setup, model=Model.TINY, saves_cpu=True, engine_args=flags), print, tmp_path
    ) as lab:
        for length in (5, 200, 300):
            traffic.generate(lab.url(), input_ids=traffic.tokens(length, 0)).raise_for_status()

        (report,) = discovery.describe(Client(None), lab.url("decode")).reports
        assert report.counters.checks["checksum"] == {"verified": 3}
        assert list(Folder(lab.kvwatch_dir()).spool.glob("*.json")) == []
