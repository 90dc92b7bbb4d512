"""Runs each test's body on every rank of a pool: one rank, or those that `ranks` names."""

import inspect

import pytest

from polymp import registry
from polymp.conformance import summary
from polymp.conformance.pool import Pool, RankFailure

_POOL = pytest.StashKey[Pool]()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="Where ranks run.")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts): run on each of these numbers of ranks")
    config.addinivalue_line("markers", "slow_graph: a graph that takes long to compile")
    config.add_cleanup(lambda: _close_pool(config))


@pytest.fixture(autouse=True)
def ranks():
    return 1


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("ranks", marker.args, ids=lambda count: f"{count}ranks")


def pytest_collection_modifyitems(items):
    """Tests with one rank count run together, so that each pool starts once."""
    items.sort(key=_ranks_of)
    for item in items:
        if (count := _ranks_of(item)) > 1:  # so that -k finds it, whatever its id
            item.extra_keyword_matches.add(f"{count}ranks")


def _ranks_of(item):
    return item.callspec.params.get("ranks", 1) if hasattr(item, "callspec") else 1


def pytest_pyfunc_call(pyfuncitem):
    config, size = pyfuncitem.config, pyfuncitem.funcargs["ranks"]
    if _POOL not in config.stash or config.stash[_POOL].size != size:
        _close_pool(config)
        config.stash[_POOL] = Pool(size, config.getoption("device", "cpu"))
    names = inspect.signature(pyfuncitem.function).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    try:
        gap = config.stash[_POOL].run(
            pyfuncitem.module.__name__, pyfuncitem.originalname, arguments
        )
    except RankFailure as failure:
        _close_pool(config)
        report = str(failure)
    else:
        return pytest.skip(gap) if gap else True
    pytest.fail(report, pytrace=False)


def pytest_terminal_summary(terminalreporter):
    outcomes = (terminalreporter.stats.get(each, []) for each in ("passed", "failed", "skipped"))
    own = [report for reports in outcomes for report in reports if hasattr(report, "interface")]
    if own:
        terminalreporter.write_sep("=", f"conformance of {registry.selected().name}")
        for line in summary.table(own):
            terminalreporter.write_line(line)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    report.interface = summary.interface_of(item.name)
    return report


def _close_pool(config):
    if _POOL in config.stash:
        config.stash[_POOL].close()
        del config.stash[_POOL]
