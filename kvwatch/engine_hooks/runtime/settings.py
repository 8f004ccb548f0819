"""The engine's environment variables."""

import os
import re
from dataclasses import dataclass

from kvwatch.core.control import DEFAULT_MODE, Mode
from kvwatch.core.folder import Folder
from kvwatch.core.messages import printable
from kvwatch.engine_hooks.runtime.tenants import TenantSource

OFF = "off"
FULL = "full"
_ON, _SAMPLED = "on", "sampled"


@dataclass(frozen=True)
class Settings:
    folder: Folder
    # None attaches nothing.
    mode: Mode | None = DEFAULT_MODE
    mode_is_mistyped: bool = False
    checksum: str = _SAMPLED
    ledger: bool = True
    scrub: bool = False
    # None leaves it to the device's default.
    sweep_pages: int | None = None
    assumed_version: str | None = None
    tenant: TenantSource | None = None
    # A typo must neither stop the engine nor switch protection off.
    problems: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls) -> "Settings":
        problems = []

        def choose(name: str, default: str, choices: list[str], if_wrong: str = "") -> str:
            # A blank is what a template leaves of a value that it lacks.
            value = os.environ.get(name, default).strip().lower() or ("" if if_wrong else default)
            if value in choices:
                return value
            used = if_wrong or default
            problems.append(
                f"{name}={printable(value)} is not one of {', '.join(choices)}; using {used}"
            )
            return used

        # Whoever sets a mode mostly wants less than the default, so a typo must not disable.
        modes = [*(mode.value for mode in Mode), OFF]
        mode = choose("KVWATCH_MODE", DEFAULT_MODE.value, modes, if_wrong=Mode.BLOCK.value)
        mode_is_mistyped = bool(problems)
        checksum = choose("KVWATCH_CHECKSUM", _SAMPLED, [_SAMPLED, FULL, OFF])
        ledger = choose("KVWATCH_LEDGER", _ON, [_ON, OFF]) == _ON
        scrub = choose("KVWATCH_SCRUB", OFF, [_ON, OFF]) == _ON
        sweep = os.environ.get("KVWATCH_SWEEP_PAGES", "").strip()
        sweep_pages = int(sweep) if re.fullmatch(r"[1-9][0-9]{0,3}", sweep) else None
        if sweep and not sweep_pages:
            problems.append(f"KVWATCH_SWEEP_PAGES={printable(sweep)} is not from 1 to 9999")
        tenant, named = None, os.environ.get("KVWATCH_TENANT", "").strip()
        try:
            tenant = TenantSource.parse(named) if named else None
        except ValueError as error:
            problems.append(f"KVWATCH_TENANT={printable(named)} {error}; naming no tenant")
        return cls(
            folder=Folder.from_environment(),
            mode=None if mode == OFF else Mode(mode),
            mode_is_mistyped=mode_is_mistyped,
            checksum=checksum,
            ledger=ledger,
            scrub=scrub,
            sweep_pages=sweep_pages,
            assumed_version=os.environ.get("KVWATCH_ASSUME_VERSION") or None,
            tenant=tenant,
            problems=tuple(problems),
        )
