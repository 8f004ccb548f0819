"""The entry point."""

from kvwatch.engine_hooks.runtime.hooks import Dispatcher
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import targets
from kvwatch.engine_hooks.sglang.front_ends import FrontEndHooks
from kvwatch.engine_hooks.sglang.id_hooks import IdHooks
from kvwatch.engine_hooks.sglang.native_checks import NativeCheckHooks
from kvwatch.engine_hooks.sglang.rank import Rank


def install() -> None:
    """SGLang calls this once in each of its processes."""
    settings = Settings.from_environment()
    if settings.mode is not None:
        rank = build(settings, Reporter(settings.folder, settings.mode))
        targets.register(rank.dispatcher.wrapper, settings.assumed_version)


def build(settings: Settings, reporter: Reporter) -> Rank:
    def failed(hook: str, error: Exception) -> None:
        reporter.start()
        reporter.hook_failed(hook, error)

    reporter.mode_is_mistyped = settings.mode_is_mistyped
    dispatcher = Dispatcher(reporter.timer, failed)
    rank = Rank(settings, reporter, dispatcher)
    native = NativeCheckHooks(reporter, settings.assumed_version)
    ids = IdHooks(settings.tenant, lambda: targets.follows_ids(settings.assumed_version))
    dispatcher.add(FrontEndHooks(settings, reporter), ids, rank, native)
    return rank
