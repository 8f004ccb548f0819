"""An agent process behind a spool that is full."""

from kvwatch.core import records
from kvwatch.core.findings import Kind
from kvwatch.engine_hooks.runtime.reporter import MAX_SPOOLED_FINDINGS
from tests.services.nodes import Node, eventually, start_all
from tests.unit.samples import finding


def test_it_answers_latches_and_enables_before_the_spool_is_stored(stack, tmp_path):
    node = Node(tmp_path, "behind", mode="enforce")
    node.folder.create()
    for number in range(MAX_SPOOLED_FINDINGS):
        found = finding(Kind.FOREIGN_PAGE, model="old")
        (node.folder.spool / f"{number:020d}-{found.id}.json").write_bytes(records.encode(found))

    start_all(stack, node)
    assert node.get("/readyz/old").status_code == 503
    node.find("new")
    eventually(lambda: node.refuses("new"), "the new leak's latch")
    assert node.enable("old").status_code == 200
    assert node.post("/v1/mode", mode="block").status_code == 200
    node.process.kill()
    assert any(node.folder.spool.iterdir())

    node.start()
    eventually(lambda: not any(node.folder.spool.iterdir()), "the spool to be stored")
    assert node.latches() == {"new"}
    incidents = {
        (i["model"], i["findings"], i["closed"] is None) for i in node.status()["incidents"]
    }
    assert incidents == {("old", MAX_SPOOLED_FINDINGS, False), ("new", 1, True)}
