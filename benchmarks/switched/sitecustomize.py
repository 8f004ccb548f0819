"""Loaded into a lab's engines: lets `benchmarks.lab` switch the hooks off, and times them.

The shared file is of doubles. The first is the switch. Each other is the CPU time that has been
spent around one hook's target. While the hooks are off, that is what the timing itself costs.
"""

import json
import mmap
import os
import time


def _install(cells, places):
    from kvwatch.engine_hooks.runtime import patching
    from kvwatch.engine_hooks.runtime.hooks import Dispatcher
    from kvwatch.engine_hooks.runtime.http_middleware import DisabledModelMiddleware

    wrapper, serve, clock = Dispatcher.wrapper, DisabledModelMiddleware.__call__, time.thread_time

    def unhooked(original, /, *args, **kwargs):
        return original(*args, **kwargs)

    def around(hook, hooked, original, /, *args, **kwargs):
        inside = 0.0

        def call(*args, **kwargs):
            nonlocal inside
            entered = clock()
            try:
                return original(*args, **kwargs)
            finally:
                inside += clock() - entered

        # The transport's worker waits inside this call, from before the switch is thrown.
        chosen, began = hooked if cells[0] or hook == "take_chunk" else unhooked, clock()
        try:
            return chosen(call, *args, **kwargs)
        finally:
            if cells[0] or chosen is unhooked:
                cells[places[hook]] += clock() - began - inside

    def switched(dispatcher, hook):
        hooked = wrapper(dispatcher, hook)
        return lambda *args, **kwargs: around(hook, hooked, *args, **kwargs)

    def switch_vllms_worker(module):
        prepare = module.Answers._prepare
        module.Answers._prepare = lambda own, *args, **kwargs: around(
            "prepare", prepare.__get__(own), *args, **kwargs
        )

    async def serve_or_not(middleware, *call):
        await (serve(middleware, *call) if cells[0] else middleware._app(*call))

    Dispatcher.wrapper, DisabledModelMiddleware.__call__ = switched, serve_or_not
    patching.when_imported("kvwatch.engine_hooks.vllm.worker", switch_vllms_worker)


if (_role := os.environ.get("KVWATCH_LAB_NAME")) in ("prefill", "decode"):
    _descriptor = os.open(os.environ["KVWATCH_LAB_SWITCH"], os.O_RDWR)
    _places = json.loads(os.environ["KVWATCH_LAB_PLACES"])[_role]
    _install(memoryview(mmap.mmap(_descriptor, 0)).cast("d"), _places)
