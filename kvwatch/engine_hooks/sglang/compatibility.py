"""Says whether the installed SGLang has every function that the hooks wrap, as they know it.

kvwatch-compat            exits 0 for a known release, 3 for provisional checks, 1 for none
kvwatch-compat --record   prints the signatures, for a release that is being added
"""

import argparse
import inspect
import pkgutil
import sys
from importlib import resources

from kvwatch.engine_hooks.sglang import targets
from kvwatch.support import releases

_UNSAID = inspect.Parameter.empty


def signature(name: str) -> str | None:
    """Its parameters' names, with a `=` after each that has a default."""
    try:
        found = inspect.signature(pkgutil.resolve_name(name))
    except (AttributeError, ImportError, TypeError, ValueError):
        return None
    bare = [
        p.replace(annotation=_UNSAID, default=_UNSAID if p.default is _UNSAID else None)
        for p in found.parameters.values()
    ]
    text = str(found.replace(parameters=bare, return_annotation=_UNSAID))
    return text.replace("=None", "=")[1:-1]


def fits(known: str, found: str | None) -> bool:
    """New parameters do no harm if they are optional and leave the others in their places."""
    if found is None:
        return False
    old, new = known.split(", "), found.split(", ")
    added = [name for name in new if name not in old]
    by_place = next((n for n, name in enumerate(old) if name.startswith("*")), len(old))
    is_in_place = new[:by_place] == old[:by_place]
    return is_in_place and set(old) <= set(new) and all(n[-1] == "=" or n[0] == "*" for n in added)


def installed(release: str) -> dict[str, str]:
    """Of the targets that this release is expected to have, those that it has."""
    hooks = [hook for hook in targets.HOOKS.values() if not releases.is_before(release, hook.since)]
    names = [name for hook in hooks for name in hook.methods]
    names += filter(None, (targets.named_target(hook, release) for hook in targets.HOOKS.values()))
    return {name: found for name in sorted(set(names)) if (found := signature(name)) is not None}


def recorded() -> dict[str, dict[str, str]]:
    """By release, the newest first."""
    files = (resources.files(__package__) / "signatures").iterdir()
    return {
        file.name.removesuffix(".txt"): dict(
            line.removesuffix(")").split("(") for line in file.read_text("utf-8").splitlines()
        )
        for file in sorted(files, key=lambda file: releases.release(file.name), reverse=True)
    }


def nearest() -> tuple[str, list[str]]:
    """The release that the installed one is most like, and the targets in which they differ."""
    differences = {
        release: [name for name, known in names.items() if not fits(known, signature(name))]
        for release, names in recorded().items()
    }
    return min(differences.items(), key=lambda item: len(item[1]))


def main() -> None:
    parser = argparse.ArgumentParser(
        "kvwatch-compat", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    is_recording = parser.parse_args().record
    try:
        from sglang import __version__ as version
    except ImportError as error:
        parser.error(f"run it with the engine's Python: {error}")
    if is_recording:
        sys.stdout.writelines(f"{name}({text})\n" for name, text in installed(version).items())
    else:
        status, lines = _verdict(version)
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.exit(status)


def _verdict(version: str) -> tuple[int, list[str]]:
    release, differing = nearest()
    known = recorded()[release]
    changes = [
        f"  {name}({known[name]}) is " + ("missing" if now is None else f"now ({now})")
        for name in differing
        for now in [signature(name)]
    ]
    if differing:
        effect = "Some checks may report `blind`" if releases.is_known(version) else "No check runs"
        return 1, [f"SGLang {version} differs from {release}, the nearest. {effect}:", *changes]
    if releases.is_known(version):
        return 0, [f"SGLang {version} is a known release, and every hook's target matches."]
    return 3, [
        f"SGLang {version} is unknown, but every hook's target matches that of {release}.",
        "The checks will report and page. They fail no request and disable nothing",
        f"until you set KVWATCH_ASSUME_VERSION={release}.",
    ]
