"""Installs polymp with the lowest version of each dependency that pyproject.toml allows.

python install_lowest.py EXTRA...
"""

import re
import subprocess
import sys
from pathlib import Path

import tomli

ROOT = Path(__file__).parents[1]

project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
extras = [line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra]]
pins = [re.sub(r">=([\w.]+).*", r"==\1", line) for line in project["dependencies"] + extras]
subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *pins], check=True)
subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", ROOT], check=True)
print("Installed", *pins)
