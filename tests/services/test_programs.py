"""Where the tests' programs come from."""

import hashlib
from unittest import mock

from playwright.sync_api import Error

from kvwatch.lab.process import run
from tests.services import browser, programs


def publish(repository, name, file, depends=""):
    """Adds a package of one file to a repository on disk, and returns its control fields."""
    tree, archive = repository / name, repository / f"{name}_1_all.deb"
    fields = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: a test\nDescription: x\n"
    fields += depends and f"Depends: {depends}\n"
    for path, text in ((tree / "DEBIAN/control", fields), (tree / file, "")):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
        path.write_text(text)
        path.chmod(0o755)
    run("dpkg-deb", "--build", tree, archive)
    content = archive.read_bytes()
    with (repository / "Packages").open("a") as index:
        index.write(f"{fields}Filename: ./{archive.name}\nSize: {len(content)}\n")
        index.write(f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n")
    return fields


def test_an_unpacked_program_has_its_data_even_if_the_system_has_it_too(tmp_path, monkeypatch):
    publish(tmp_path, "viewer", "usr/bin/viewer", depends="viewer-common, libc6")
    publish(tmp_path, "libc6", "lib/libc.so.6")
    installed = publish(tmp_path, "viewer-common", "usr/lib/viewer/data")
    (tmp_path / "status").write_text(f"{installed}Status: install ok installed\n")
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{tmp_path} ./\n")
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc "{tmp_path}"; Dir::State::status "{tmp_path}/status";'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("KVWATCH_LAB_CACHE", str(tmp_path / "cache"))

    root = programs.unpacked("viewer", "viewer").root

    assert (root / "usr/lib/viewer/data").exists()
    assert not (root / "lib/libc.so.6").exists()


def test_the_first_browser_on_the_path_that_starts_is_used(tmp_path, monkeypatch):
    for name in ("chromium", "google-chrome"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    launcher = mock.Mock(**{"launch.side_effect": [Error("it needs a snap"), "started"]})

    assert browser.launch(launcher, {}, tmp_path) == "started"
    assert launcher.launch.call_args.kwargs["executable_path"] == str(tmp_path / "google-chrome")
