"""Runs a launched script or module, which may start its framework's servers before polymp does."""

from __future__ import annotations

import os
import runpy
import sys

from polymp import registry
from polymp.distributed import listening

if __name__ == "__main__":
    listening.confine(registry.selected(), os.environ["MASTER_ADDR"])
    if sys.argv[1] == "-m":
        sys.argv, sys.path[0] = sys.argv[2:], os.getcwd()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = sys.argv[1:], os.path.dirname(os.path.realpath(sys.argv[1]))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
