"""A thin environment over the cached one, so that each lab chooses what its engines load."""

import importlib.metadata
import shutil
from collections.abc import Sequence
from pathlib import Path

import kvwatch
from kvwatch.lab.tools import run, uv

_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


def create(
    folder: Path,
    base_python: Path,
    *,
    hooks: bool,
    source: str | None = None,
    packages: Sequence[str] = (),
) -> Path:
    """Return the overlay's interpreter. It has the lab's plugin and, with `hooks`, kvwatch.

    `source` is anything that `pip install --no-deps` takes. The default is the running kvwatch.
    """
    python = folder / "bin" / "python"
    uv("venv", "--no-project", "--python", base_python, folder)
    site = Path(run(python, "-c", _SITE_PACKAGES).strip())
    base_site = run(base_python, "-c", _SITE_PACKAGES).strip()
    (site / "lab_base.pth").write_text(f"import site; site.addsitedir({base_site!r})\n")
    # Each engine process imports thousands of modules, a quarter faster with rarer collections.
    (site / "lab_gc.pth").write_text("import gc; gc.set_threshold(100_000, 50, 100)\n")

    plugin = shutil.copytree(Path(__file__).with_name("plugin"), folder / "plugin")
    uv("pip", "install", "--python", python, "--no-deps", plugin, *packages)
    if hooks and source:
        uv("pip", "install", "--python", python, "pip")
        run(python, "-m", "pip", "install", "--no-deps", source)
    elif hooks:
        _link_running_kvwatch(site)
    return python


def _link_running_kvwatch(site: Path) -> None:
    (site / "kvwatch").symlink_to(Path(kvwatch.__file__).parent)
    installed = importlib.metadata.distribution("kvwatch")
    metadata = site / f"kvwatch-{installed.version}.dist-info"
    metadata.mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (metadata / name).write_text(installed.read_text(name) or "", encoding="utf-8")
