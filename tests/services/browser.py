"""Debian's headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
from pathlib import Path
from unittest import mock

from playwright.sync_api import sync_playwright

from kvwatch.lab import system_libraries
from kvwatch.lab.environment import cache_folder
from kvwatch.lab.process import HOST
from tests.services.programs import debian

DESKTOP, PHONE = {"width": 1200, "height": 900}, {"width": 360, "height": 740}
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
    program = debian("chromium-headless-shell", "chromium-headless-shell")
    env, path = program.env, program.path
    if program.root != Path("/"):
        # Its launcher is a script that looks for the program in the system's own folders.
        (path,) = program.root.glob("usr/lib/chromium/*headless*shell")
        env["LD_LIBRARY_PATH"] += "".join(
            f":{p}" for p in program.root.glob("usr/lib/*/pulseaudio")
        )
        fonts = "".join(
            f"<dir>{root / 'usr/share/fonts'}</dir>" for root in (program.root, Path("/"))
        )
        for generic, name in _FONTS.items():
            preferred = f"<prefer><family>{name}</family></prefer>"
            fonts += f"<alias><family>{generic}</family>{preferred}</alias>"
        settings = folder / "fonts.conf"
        settings.write_text(f"<fontconfig>{fonts}<cachedir>{folder}</cachedir></fontconfig>")
        env["FONTCONFIG_FILE"] = str(settings)
    libraries = system_libraries.provide(cache_folder() / "programs/playwright", print, _FOR_NODE)
    with mock.patch.dict(os.environ, LD_LIBRARY_PATH=libraries), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET, env=env)
        with contextlib.closing(browser):
            yield browser
