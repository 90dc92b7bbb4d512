"""Runs the manual's Python, and compares what it prints with a text block that follows it.

python manual.py ROOT SCRATCH

A page's blocks make one script. Pages that import PyTorch are for that backend.
"""

import contextlib
import io
import os
import re
import sys
from pathlib import Path

import pytest

import polymp

BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.S)


def words(text):
    return [float(each) if re.fullmatch(r"\d+\.\d+", each) else each for each in text.split()]


def run_page(page):
    names = {}
    for code, shown in BLOCK.findall(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), names)
        if shown and polymp.current_mesh().rank == 0:
            found = printed.getvalue()  # its last digit may be rounded the other way
            assert words(found) == pytest.approx(words(shown), abs=1.5e-3), (page.name, found)
            print("printed as shown:", page.name)


os.chdir(sys.argv[2])
for page in sorted(Path(sys.argv[1]).glob("docs/*.md")):
    text = page.read_text()
    if BLOCK.search(text) and (polymp.backend().name == "torch" or "import torch" not in text):
        polymp.init()
        run_page(page)
        print("ran", page.name)
