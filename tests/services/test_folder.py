"""The folder under the system's own cleaner."""

from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.engine_hooks.runtime.reporter import Reporter
from tests.services.nodes import Node, eventually
from tests.services.programs import debian
from tests.unit.samples import MODEL, facts


def clean(folder):
    """As a month of /var/tmp's rule would, with an age of nothing."""
    rule = folder.parent / "rule.conf"
    rule.write_text(f"e {folder} - - - 0\n")
    program = debian("systemd-tmpfiles", "systemd")
    program.run("--clean", rule)


def test_cleaning_old_files_while_the_agent_is_down_loses_nothing(tmp_path):
    aged = tmp_path / "var-tmp"
    aged.mkdir()
    node = Node(aged, "kvwatch")
    with node:
        first = node.find(MODEL)
        eventually(lambda: node.findings(), "the finding to be stored")
        token = node.bearer()
    hooks = Reporter(node.folder, Mode.ENFORCE)
    hooks.facts = facts(model="another")
    hooks.report(Kind.FOREIGN_PAGE, "found while the agent was down")
    hooks.flush()
    unprotected = node.folder.root / "another-program's"
    unprotected.touch()

    clean(aged)
    node.configure()  # its config file was cleaned away too

    assert not unprotected.exists()
    assert node.latches() == {MODEL}
    with node:
        eventually(lambda: node.latches() == {MODEL, "another"}, "the waiting finding to latch")
        assert first.id in {found["id"] for found in node.findings()}
        assert node.bearer() == token
