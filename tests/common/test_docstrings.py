"""Runs the examples in polymp's docstrings.

Each docstring's examples run on one rank, after `polymp.init(seed=0)`, in an empty working
directory, with `polymp`, `nn`, `ops` and `np` in scope. To run only some modules' examples:

    python tests/common/test_docstrings.py polymp.ops polymp.nn.dense
"""

import doctest
import importlib
import os
import pkgutil
import re
import sys
import tempfile

import numpy as np

import polymp

LEFT_OUT = "polymp.conformance", "polymp.cli", "polymp.__main__"


def module_names(package):
    yield package.__name__
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if found.name not in LEFT_OUT:
            yield from module_names(importlib.import_module(found.name))


def run_examples(names):
    """Print each failure and a summary, and return the exit code."""
    scope = {"polymp": polymp, "nn": polymp.nn, "ops": polymp.ops, "np": np}
    runner, home = doctest.DocTestRunner(verbose=False), os.getcwd()
    for name in names:
        # The module's own globals stay out of scope, since a reader does not have them.
        for docstring in doctest.DocTestFinder().find(importlib.import_module(name), globs=scope):
            if not docstring.examples:
                continue
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                polymp.init(seed=0)
                runner.run(docstring)
                os.chdir(home)
    print(f"{runner.tries} examples ran, and {runner.failures} failed.")
    return int(runner.failures > 0 or runner.tries == 0)


def test_the_examples_give_the_output_that_they_show(run):
    # In a process of its own, because the examples bind the backend.
    assert re.search(r"^[1-9]\d* examples ran, and 0 failed", run(__file__).stdout, re.MULTILINE)


if __name__ == "__main__":
    prefixes = tuple(sys.argv[1:]) or "polymp"
    sys.exit(run_examples([name for name in module_names(polymp) if name.startswith(prefixes)]))
