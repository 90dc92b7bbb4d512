"""Runs each fault's conformance tests, and prints the exit codes and reports as JSON.

python -m polymp_broken.in_turn '{"FAULT": "SELECTION"}'
"""

import contextlib
import io
import json
import sys

import typer

from polymp.cli.conformance import conformance
from polymp.conformance import pool
from polymp_broken import plant


class Lasting(pool.Pool):
    """One rank cannot get out of step, so it can stay up after a failure."""

    def close(self):
        pass


def outcome(fault, selection):
    plant(fault)  # for ranks that start from now on
    alone.run("polymp_broken", "plant", {"fault": fault})
    with contextlib.redirect_stdout(io.StringIO()) as report:
        try:
            conformance(selection, first_failure=True)
        except typer.Exit as end:
            return end.exit_code, report.getvalue()


with Lasting(1, "cpu") as alone:
    new_pool = pool.Pool
    pool.Pool = lambda size, device: alone if size == 1 else new_pool(size, device)
    print(json.dumps({each[0]: outcome(*each) for each in json.loads(sys.argv[1]).items()}))
