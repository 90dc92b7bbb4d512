"""Runs each test's body on every rank of a pool: one rank, or those that `ranks` names."""

import inspect

import pytest

from polymp.conformance.pool import Pool, RankFailure

_POOL = pytest.StashKey[Pool]()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="Where ranks run.")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts): run on each of these numbers of ranks")
    config.add_cleanup(lambda: _close_pool(config))


@pytest.fixture(autouse=True)
def ranks():
    return 1


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("ranks", marker.args, ids=lambda count: f"{count}ranks")


def pytest_collection_modifyitems(items):
    """Tests with one rank count run together, so that each pool starts once."""
    items.sort(
        key=lambda item: item.callspec.params.get("ranks", 1) if hasattr(item, "callspec") else 1
    )


def pytest_pyfunc_call(pyfuncitem):
    config, size = pyfuncitem.config, pyfuncitem.funcargs["ranks"]
    if _POOL not in config.stash or config.stash[_POOL].size != size:
        _close_pool(config)
        config.stash[_POOL] = Pool(size, config.getoption("device", "cpu"))
    names = inspect.signature(pyfuncitem.function).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    try:
        config.stash[_POOL].run(pyfuncitem.module.__name__, pyfuncitem.originalname, arguments)
    except RankFailure as failure:
        _close_pool(config)
        report = str(failure)
    else:
        return True
    pytest.fail(report, pytrace=False)


def _close_pool(config):
    if _POOL in config.stash:
        config.stash[_POOL].close()
        del config.stash[_POOL]
