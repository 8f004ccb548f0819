"""Loaded into a lab's engines, where it breaks kvwatch's hooks as the test's file says.

The file holds any of:

    raises   a handler, such as "DecodeHooks.after_gate", that raises `error` at once
    every    ... on its next call, and then on every so many
    removed  a hook whose target the engine lacks. It counts from the engine's next start.
    revival  when it changes, the next `/server_info` sets the rank's checks up afresh
"""

import collections
import dataclasses
import itertools
import json
import os
from pathlib import Path

_GONE = "_was_renamed"


def _setting():
    return json.loads(Path(os.environ["KVWATCH_LAB_SABOTAGE"]).read_text())


def _raising(handler, name):
    calls = collections.defaultdict(itertools.count)

    def sabotaged(*args, **kwargs):
        wanted = _setting()
        if wanted.get("raises") == name and next(calls[wanted["error"]]) % wanted["every"] == 0:
            raise type(wanted["error"], (Exception,), {})
        return handler(*args, **kwargs)

    return sabotaged


def _reviving(describe):
    revivals = {None}

    def revive(hooks, result, scheduler, *args, **kwargs):
        if (revival := _setting().get("revival")) not in revivals:
            revivals.add(revival)
            hooks.start(scheduler)
        return describe(hooks, result, scheduler, *args, **kwargs)

    return revive


def _install():
    from kvwatch.engine_hooks.sglang import checks, plugin, rank, targets

    rank.Rank.after_describe = _reviving(rank.Rank.after_describe)
    for part in {
        value
        for module in (plugin, rank, checks)
        for value in vars(module).values()
        if isinstance(value, type)
    }:
        for name, handler in list(vars(part).items()):
            if name.startswith(("before_", "after_")):
                setattr(part, name, _raising(handler, f"{part.__name__}.{name}"))

    if hook := targets.HOOKS.get(_setting().get("removed")):

        def renamed(scheduler):
            return [(owner, method + _GONE) for owner, method in hook.target(scheduler)]

        target = hook.target + _GONE if isinstance(hook.target, str) else renamed
        targets.HOOKS[hook.name] = dataclasses.replace(hook, target=target)


if os.environ.get("KVWATCH_LAB_NAME") in ("prefill", "decode"):
    _install()
