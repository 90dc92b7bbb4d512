import contextlib
import itertools
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from polymp.conformance.pool import Pool, RankFailure

TIME_LIMIT, SLOW_TIME_LIMIT = 600, 2400

if os.environ.get("POLYMP_BACKEND") == "oneflow":
    collect_ignore = ["common/test_sparse_and_complex.py"]


def pytest_configure():
    # A shell ignores Ctrl-C in its background jobs, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under nohup, children would inherit the deafness to a closed terminal, but not this handler.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session")
def run(request):
    """Runs Python in a process of its own, and checks the exit code."""
    is_slow = any(test.get_closest_marker("slow") for test in request.session.items)

    def run(*arguments, python=sys.executable, code=0, **environment):
        done = subprocess.run(
            [python, *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=SLOW_TIME_LIMIT if is_slow else TIME_LIMIT,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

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
def on_two_ranks(pytestconfig, device):
    """Calls a function of a module in `pythonpath` on two ranks, which stay up between tests."""
    folders = [*map(str, pytestconfig.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    pools = []

    def on_two_ranks(module, function, **arguments):
        if not pools:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, folders)))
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
