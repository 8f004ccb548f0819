"""An agent process that is killed, or whose files fail it."""

import contextlib
import random
import threading
import time

import httpx
import pytest

from kvwatch.core.folder import Folder
from kvwatch.lab.process import LabError
from tests.services.disks import SmallDisk
from tests.services.nodes import Node, eventually, start_all


@pytest.mark.timeout(3600)
def test_kills_at_random_moments_lose_no_finding_latch_or_page(stack, tmp_path, pagerduty, scale):
    dice, node = random.Random(9), Node(tmp_path, "killed", pagerduty=pagerduty.settings())
    began = time.monotonic()
    start_all(stack, node)
    start_s = time.monotonic() - began
    found, promised, in_the_middle = [], set(), 0

    def disable(model):
        with contextlib.suppress(httpx.TransportError):
            node.disable(model).raise_for_status()
            promised.add(model)

    for turn in range(scale(4, 200)):
        is_starting = turn % 4 == 3
        if not is_starting:
            node.wait_until_up()
        operator = threading.Thread(target=disable, args=(f"by-hand-{turn}",))
        operator.start()
        batch = [node.find(f"leaking-{turn}") for _ in range(8)]
        # From a tenth of a millisecond, within the first write, to the page's delivery.
        time.sleep(dice.uniform(0, 1.2 * start_s) if is_starting else 10 ** dice.uniform(-4, -0.3))
        node.process.kill()
        operator.join()

        found += batch
        waiting = {path.stem.partition("-")[2] for path in node.folder.spool.glob("*.json")}
        taken = [finding for finding in found if finding.id not in waiting]
        promised |= {finding.model for finding in taken}
        assert promised <= node.latches(), f"after kill {turn}"
        in_the_middle += batch[0].model in node.latches() and batch[-1].id in waiting
        node.launch()

    node.wait_until_up()
    models = {finding.model for finding in found}
    eventually(lambda: all(map(pagerduty.about, models)), "every page")
    assert sorted(f["id"] for f in node.all_findings()) == sorted(f.id for f in found)
    assert promised | models <= node.latches()
    assert sorted((i.payload["component"], i.is_open) for i in pagerduty.incidents) == sorted(
        (model, True) for model in models
    )
    print(f"{len(found)} findings, {len(promised)} latches, {in_the_middle} kills within a batch")
    assert in_the_middle >= scale(0, 10)


def test_on_a_full_disk_a_leak_still_latches_and_pages(stack, tmp_path, pagerduty):
    small = stack.enter_context(SmallDisk(tmp_path / "disk"))
    node, disk = Node(tmp_path, "disk", small.wrap(), pagerduty=pagerduty.settings()), small.outside
    node.folder = Folder(disk)
    start_all(stack, node)
    node.disable("earlier")
    # It takes no more room when it is moved into the spool.
    leak = node.find("leaking", into=disk)

    small.fill()
    eventually(lambda: pagerduty.about(None, "storage"), "a page about the disk")
    assert not (disk / "agent" / "reserve").exists()
    small.fill()
    (waiting,) = disk.glob(f"*{leak.id}.json")
    waiting.rename(node.folder.spool / waiting.name)

    eventually(lambda: node.refuses("leaking"), "the latch")
    eventually(lambda: pagerduty.about("leaking", "leak"), "a page about the leak")
    small.fill()
    assert node.enable("earlier").status_code == 507
    assert node.disable("later").status_code == 507
    assert node.get("/readyz/later").status_code == 503
    assert "Storage is failing" in node.command("status")
    assert "kvwatch_storage_ok 0.0" in node.get("/metrics").text
    assert "CRITICAL The agent's storage is failing" in node.process.output()

    small.empty()
    eventually(lambda: not pagerduty.about(None, "storage")[0].is_open, "the disk's page to end")
    assert [found["id"] for found in node.findings() if found["model"] == "leaking"] == [leak.id]
    assert node.latches() == {"earlier", "leaking", "later"}


def test_damaged_files_clear_no_latch_and_are_paged_for(stack, tmp_path, pagerduty):
    (node,) = start_all(stack, Node(tmp_path, "damaged", pagerduty=pagerduty.settings()))
    (node.folder.spool / "0-torn.json").write_text('{"format": 1, "kind": "unwr')
    node.find("leaking")
    eventually(lambda: node.refuses("leaking"), "the latch")
    eventually(lambda: pagerduty.about("unknown", "blind"), "a page about the record")
    assert "0-torn.json" in pagerduty.about("unknown")[0].payload["summary"]
    assert (node.folder.spool / "0-torn.unreadable").exists()

    node.folder.control.write_bytes(b"\0" * 100)
    eventually(lambda: "has been rewritten" in repr(node.findings()), "a finding about the latch")
    assert node.refuses("leaking")

    node.process.kill()
    node.folder.control.write_bytes(b"\0" * 100)
    node.start()
    assert node.refuses("leaking")
    eventually(lambda: "could not be read" in repr(node.findings()), "a finding about the start")

    node.process.kill()
    node.folder.control.write_bytes(b"\0" * 100)
    for path in node.folder.private.glob("kvwatch.db*"):
        path.unlink()
    with pytest.raises(LabError, match="it may hold a latch"):
        node.start()
    assert node.folder.control.read_bytes() == b"\0" * 100
