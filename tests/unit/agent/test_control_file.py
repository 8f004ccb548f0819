import os

from kvwatch.agent.switch.control_file import ControlFile
from kvwatch.core.control import Control, Mode
from kvwatch.core.folder import Folder


def test_engines_see_a_change_before_the_disk_is_waited_for_and_it_is_then_synced(
    tmp_path, monkeypatch
):
    folder, synced = Folder(tmp_path), []
    file, changed = ControlFile(folder), Control(mode=Mode.BLOCK)
    file.write(Control())

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, Control.decode(folder.control.read_bytes())))

    monkeypatch.setattr(os, "fsync", fsync)
    file.write(changed)

    assert synced == [(path.stat().st_ino, changed) for path in (folder.control, folder.root)]
