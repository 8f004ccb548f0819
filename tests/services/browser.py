"""A headless Chromium that can reach nothing but loopback: from the PATH, or else Debian's."""

import contextlib
import os
import shutil
from pathlib import Path
from unittest import mock

from playwright.sync_api import Error, sync_playwright

from kvwatch.lab import system_libraries
from kvwatch.lab.environment import cache_folder
from kvwatch.lab.process import HOST, inherited_env
from tests.services.programs import unpacked

DESKTOP, PHONE = {"width": 1200, "height": 900}, {"width": 360, "height": 740}
_NAMES = (
    *("chromium-headless-shell", "chromium", "chromium-browser"),
    *("google-chrome", "google-chrome-stable"),
)
_FONTS = dict.fromkeys(["system-ui", "sans", "sans-serif"], "DejaVu Sans")
_FONTS["monospace"] = "DejaVu Sans Mono"
# What the Node.js inside Playwright needs.
_FOR_NODE = {"libatomic.so.1": "libatomic1", "libstdc++.so.6": "libstdc++6"}
_QUIET = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--disable-gpu", "--no-first-run", "--no-proxy-server"),
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
)


@contextlib.contextmanager
def chromium(folder):
    libraries = system_libraries.provide(cache_folder() / "programs/playwright", print, _FOR_NODE)
    env = inherited_env()
    with (
        mock.patch.dict(os.environ, LD_LIBRARY_PATH=libraries),
        sync_playwright() as playwright,
        contextlib.closing(launch(playwright.chromium, env, folder)) as browser,
    ):
        yield browser


def launch(launcher, env, folder):
    for path in filter(None, map(shutil.which, _NAMES)):
        try:
            return launcher.launch(executable_path=path, args=_QUIET, env=env)
        except Error as error:  # Ubuntu's is a script that only asks for a snap
            print(f"{path} does not start: {error}")
    program = unpacked("chromium-headless-shell", "chromium-headless-shell")
    # Its launcher is a script that looks for the program in the system's own folders.
    (path,) = program.root.glob("usr/lib/chromium/*headless*shell")
    env = program.env | {"FONTCONFIG_FILE": str(_font_settings(program.root, folder))}
    env["LD_LIBRARY_PATH"] += "".join(f":{p}" for p in program.root.glob("usr/lib/*/pulseaudio"))
    return launcher.launch(executable_path=path, args=_QUIET, env=env)


def _font_settings(root, folder):
    fonts = "".join(f"<dir>{top / 'usr/share/fonts'}</dir>" for top in (root, Path("/")))
    for generic, name in _FONTS.items():
        preferred = f"<prefer><family>{name}</family></prefer>"
        fonts += f"<alias><family>{generic}</family>{preferred}</alias>"
    settings = folder / "fonts.conf"
    settings.write_text(f"<fontconfig>{fonts}<cachedir>{folder}</cachedir></fontconfig>")
    return settings
