"""Does the slow imports once, and then forks for each Python that `sitecustomize.py` hands over.

Its argument is a listening socket, and it ends when its input closes.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

import numpy as np

# OneFlow starts threads while it is imported, so it cannot be forked.
FRAMEWORKS = {
    "torch": ["polymp_torch.backend", "torch._dynamo", "transformers.modeling_utils"],
    "paddle": ["polymp_paddle.backend"],
}


def import_ahead():
    """Return the variables that the imports have set."""
    os.environ.setdefault("GLOG_minloglevel", "2")  # as the launcher does for Paddle's ranks
    before = dict(os.environ)
    gc.disable()
    for name in "polymp.cli", *FRAMEWORKS.get(os.environ.get("POLYMP_BACKEND"), ()):
        importlib.import_module(name)
    with contextlib.suppress(ImportError):
        importlib.import_module("transformers.models.auto.tokenization_auto")
    gc.freeze()
    gc.enable()
    return dict(os.environ.items() - before.items())


def serve(listener):
    """Return only in a fork, with its client's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def watch(connection, fork):
    """Tell the client the fork's id and its exit code. Kill the fork if the client goes first."""
    signal.signal(signal.SIGIO, lambda *_: os.killpg(fork, signal.SIGKILL))
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % fork)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def become_client(connection, variables):
    received = socket.recv_fds(connection, 1, 64)[1]
    with connection.makefile() as lines:
        arguments, environment, folder, sys.path[:], numbers = json.loads(lines.readline())
    if fork := os.fork():
        watch(connection, fork)
    connection.close()
    os.setsid()
    spare = [fcntl.fcntl(each, fcntl.F_DUPFD, 512) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(spare, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables | environment)
    np.random.seed()  # noqa: NPY002
    return arguments


def run_as_python(first, *rest):
    if first == "-m":
        sys.argv, sys.path[:0] = list(rest), [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = [first, *rest], [os.path.dirname(os.path.realpath(first))]
        runpy.run_path(os.path.abspath(first), run_name="__main__")


if __name__ == "__main__":
    set_by_imports = import_ahead()
    run_as_python(*become_client(serve(socket.socket(fileno=int(sys.argv[1]))), set_by_imports))
