"""Orders the real-engine tests so that one lab runs at a time and engines restart rarely."""

import pytest

from kvwatch.lab.models import Model
from tests.engine.deployment import Deployment
from tests.engine.installs import Installs
from tests.engine.setups import DISAGGREGATED, IN_CI, SETUPS


def _hooks(item):
    marker = item.get_closest_marker("hooks")
    return {"prefill": True, "decode": True} | (marker.kwargs if marker else {})


def _setup(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("setup")


def _model(item):
    model = SETUPS[_setup(item)].model if _setup(item) else Model.SMOL
    is_enough = model is Model.SMOL and not item.get_closest_marker("whole_model")
    return Model.SHALLOW if is_enough else model


def pytest_generate_tests(metafunc):
    if "setup" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("setups")
        metafunc.parametrize("setup", marker.args if marker else DISAGGREGATED)


def _is_chosen(item, chosen):
    """Without `--setups` this is CI's selection."""
    setup, marker = _setup(item), item.get_closest_marker("setups")
    if setup is None or chosen:
        return setup is None or setup in chosen
    return setup in (marker.kwargs if marker else {}).get("ci", IN_CI)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    option = config.getoption("--setups")
    chosen = list(SETUPS) if option == "all" else option.split(",") if option else []
    if unknown := set(chosen) - set(SETUPS):
        raise pytest.UsageError(f"no such setups: {sorted(unknown)}")
    config.hook.pytest_deselected(items=[item for item in items if not _is_chosen(item, chosen)])
    items[:] = sorted(
        (item for item in items if _is_chosen(item, chosen)),
        key=lambda item: (
            # Those that keep both cores busy come last, when the other suites have ended.
            _setup(item) is None,
            _setup(item) == "0.5.19",
            # Labs that import SGLang alike share the process that has done so.
            list(SETUPS).index(_setup(item)) if _setup(item) else 0,
            _model(item) is Model.SMOL,
            sum(_hooks(item).values()),
            not item.get_closest_marker("on_new_engines"),
        ),
    )


@pytest.fixture(scope="session")
def installs(tmp_path_factory):
    return Installs(tmp_path_factory.mktemp("installs"))


@pytest.fixture
def deployment(request, setup, installs, tmp_path_factory, _running):
    hooks, model = _hooks(request.node), _model(request.node)
    if _running and (_running[0].setup, _running[0].lab.spec.model) != (setup, model):
        _running.pop().close()
    if not _running:
        at_start = dict.fromkeys(hooks, all(hooks.values()))
        folder = tmp_path_factory.mktemp("lab")
        _running.append(Deployment(setup, model, installs, folder, at_start))
    deployment = _running[0]
    try:
        deployment.prepare(hooks)
        yield deployment
        deployment.lab.check()
    except Exception:
        _running.pop().close()
        raise


@pytest.fixture
def blocking(deployment):
    """The model keeps serving, so that bystanders and retries can be seen."""
    deployment.set_mode("block")
    return deployment
