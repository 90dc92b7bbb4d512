"""Building and loading device.cpp. This runs before PyTorch is imported."""

import ctypes
import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

from simulated_card import CARDS

SOURCE = Path(__file__).with_suffix(".cpp")
library = None


def load(torch):
    global library
    key = hashlib.sha256(SOURCE.read_bytes() + Path(torch, "version.py").read_bytes())
    built = Path(sys.prefix, f"simulated-card-{key.hexdigest()[:12]}.so")
    flags = "-std=c++20", "-shared", "-fPIC", f"-DCARDS={CARDS}", f"-I{torch}/include"
    # All of PyTorch loads first, so that this replaces what a CUDA build registers.
    links = f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib,--no-as-needed", "-ltorch"
    with SOURCE.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # of the processes that start together, one builds it
        if not built.exists():
            draft = built.with_suffix(".draft")
            subprocess.run(["g++", *flags, SOURCE, "-o", draft, *links], check=True)
            draft.rename(built)
    library = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
