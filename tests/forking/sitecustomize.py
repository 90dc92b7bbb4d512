"""Lets a fork of `server.py` do this Python's work, since a framework takes seconds to import.

Python runs this file at its start. If there is a server for this executable, the fork gets this
process's arguments, environment and files. This process only passes signals on, and then exits as
the fork did.
"""

import json
import os
import signal
import socket
import sys
import zlib


def address(folder, python):
    return os.path.join(folder, str(zlib.crc32(os.fsencode(python))))


def hand_over(path):
    listed = map(int, os.listdir("/proc/self/fd"))
    files = [each for each in listed if os.path.exists(f"/proc/self/fd/{each}")]
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as lines:
        connection.connect(path)
        socket.send_fds(connection, [b"."], files)
        request = sys.orig_argv[1:], dict(os.environ), os.getcwd(), sys.path, files
        print(json.dumps(request), file=lines, flush=True)
        fork = int(lines.readline())
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda number, _: os.kill(fork, number))
        code = int(lines.readline())
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "sitecustomize" and sys.orig_argv[1:]:
    first, path = sys.orig_argv[1], address(os.environ["FORK_SERVERS"], sys.executable)
    if (first in ("-m", "-c") or not first.startswith("-")) and os.path.exists(path):
        hand_over(path)
