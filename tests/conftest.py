import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from forking.sitecustomize import address

from polymp import registry
from polymp.conformance.pool import Pool, RankFailure

TIME_LIMIT, SLOW_TIME_LIMIT = 600, 2400
FORKING = Path(__file__).with_name("forking")
AT_START = dict(os.environ)

if os.environ.get("POLYMP_BACKEND") == "oneflow":
    collect_ignore = ["common/test_sparse_and_complex.py"]


def pytest_configure():
    # A shell ignores Ctrl-C in its background jobs, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under nohup, children would inherit the deafness to a closed terminal, but not this handler.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    backend = parameters.get("backend", os.environ.get("POLYMP_BACKEND"))
    if any(backend in each.args for each in item.iter_markers("slow_on")):
        item.add_marker("slow")


@pytest.fixture(scope="session")
def run_fresh(request):
    """Runs Python in a process of its own, and checks the exit code."""
    is_slow = any(test.get_closest_marker("slow") for test in request.session.items)

    def run_fresh(*arguments, python=sys.executable, code=0, **environment):
        done = subprocess.run(
            [python, *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=SLOW_TIME_LIMIT if is_slow else TIME_LIMIT,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run_fresh


@pytest.fixture(scope="session")
def forking():
    """Gives the variables that make each Python a fork of a server, which has done the imports."""
    pythons = {sys.executable: os.environ.get("POLYMP_BACKEND", "")}
    if not pythons[sys.executable]:  # the tests that compare backends
        named = ((os.environ.get(f"POLYMP_PYTHON_{x.upper()}"), x) for x in registry.specs())
        pythons |= {python: name for python, name in named if python}

    def variables(python_path=None):
        # Last, so that a test's own sitecustomize gets a fresh process.
        paths = filter(None, [python_path or os.environ.get("PYTHONPATH"), str(FORKING)])
        return {"FORK_SERVERS": folder, "PYTHONPATH": os.pathsep.join(paths)}

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        for python, backend in pythons.items():
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address(folder, python))
                listener.listen()
                server = subprocess.Popen(
                    [python, FORKING / "server.py", str(listener.fileno())],
                    env=AT_START | {"POLYMP_BACKEND": backend},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                )
            servers.enter_context(server)
        yield variables


@pytest.fixture(scope="session")
def run(run_fresh, forking):
    """Like `run_fresh`, but seconds faster. Use that where a process's start or its id matters.

    Libraries read variables at their import, so a call that sets any of theirs starts afresh too.
    """

    def run(*arguments, **options):
        variables = {name for name in options if name.isupper()} - {"PYTHONPATH"}
        if all(name.startswith("POLYMP_") for name in variables):
            options |= forking(options.get("PYTHONPATH"))
        return run_fresh(*arguments, **options)

    return run


@pytest.fixture
def start():
    """Starts Python in the background, and ends it with the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, under=(), **environment):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [*under, sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env={**os.environ, **environment}, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="session")
def device():
    return "cpu"


@pytest.fixture(scope="module")
def on_two_ranks(pytestconfig, device, forking):
    """Calls a function of a module in `pythonpath` on two ranks, which stay up between tests."""
    folders = [*map(str, pytestconfig.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    pools = []

    def on_two_ranks(module, function, **arguments):
        if not pools:
            with pytest.MonkeyPatch.context() as patch:
                for name, value in forking(os.pathsep.join(filter(None, folders))).items():
                    patch.setenv(name, value)
                pools.append(Pool(2, device))
        try:
            assert pools[0].run(module, function, arguments) is None
        except RankFailure:
            pools.pop().close()
            raise

    yield on_two_ranks
    for pool in pools:
        pool.close()


@pytest.fixture
def script(tmp_path):
    numbers = itertools.count()

    def write(source):
        path = tmp_path / f"my script {next(numbers)}.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write
