"""The public surface of every release, against today's code on this backend."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from polymp import cli

surface = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("surface.py")))
RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("surface-*.json"))
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"

LIBRARY = """
from dataclasses import dataclass
import typer

def fit(model, steps=10, *, lr=0.1, clip=None): ...

@dataclass
class StepResult:
    loss: float
    norm: float
    skipped: bool = False
    @property
    def rank(self): ...

class Refused(ValueError): ...

app = typer.Typer()

@app.command()
def doctor(): ...

@app.command()
def convert(source: str, target: str, keep: int = 3, dtype: str = "bf16"): ...
"""
NAMES = [
    *(f"library.{name}" for name in ("fit", "StepResult", "StepResult.rank", "Refused")),
    "library convert",
]


def test_every_released_name_keeps_its_signature():
    assert RELEASES
    for path in RELEASES:
        released = json.loads(path.read_text())
        current = surface.describe(released, surface.installed_roots(), cli.app)
        found = surface.breaks(released, current)
        assert surface.unlisted(found, CHANGELOG.read_text()) == [], path.name


def test_a_break_passes_only_if_the_changelog_lists_it():
    rows = "| `library.fit`, `lr` | Rename it |\n| `library.Refused` | Catch `ValueError` |\n"
    found = ["library.fit: lr is gone", "library.Refused is gone", "library.fit: clip is gone"]
    assert surface.unlisted(found, f"### Breaking changes\n\n{rows}") == found[2:]
    assert surface.unlisted(found, f"### Breaking changes\n\n### New\n\n{rows}") == found


def test_a_flag_that_polymp_loses_is_found():
    released = json.loads(RELEASES[0].read_text())
    app = typer.Typer()
    app.registered_commands = [*cli.app.registered_commands]
    app.command("doctor")(lambda: None)
    current = surface.describe(released, surface.installed_roots(), app)
    found = surface.unlisted(surface.breaks(released, current), CHANGELOG.read_text())
    assert found == ["polymp doctor: --markdown is gone"]


def breaks_after(old, new):
    """What replacing `old` with `new` in the library's source breaks."""

    def describe(source):
        names = {"__name__": "__main__"}
        exec(source, names)
        return surface.describe(NAMES, {"library": SimpleNamespace(**names)}, names["app"])

    assert LIBRARY.count(old) == 1
    return surface.breaks(describe(LIBRARY), describe(LIBRARY.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lr=0.1", "warmup=0, lr=0.1"),
        ("steps=10", "steps=10, seed=0"),
        ("clip=None", "clip=None, **options"),
        ("model", "model=None"),
        ("bool = False", "bool = False\n    count: int = 0"),
        ("keep: int", "force: bool = False, keep: int"),
        ("ValueError", "ValueError, LookupError"),
    ],
)
def test_an_addition_passes(old, new):
    assert breaks_after(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def fit", "def train", "library.fit is gone"),
        (", clip=None", "", "fit: clip is gone"),
        ("lr=", "rate=", "fit: lr is gone"),
        ("0.1", "0.2", "lr had the default 0.1, and has 0.2"),
        ("steps=10", "steps", "steps had the default 10, and has required"),
        ("steps=10, *", "*, steps=10", "steps was positional_or_keyword, and is keyword_only"),
        ("steps=10", "seed=0, steps=10", "parameters are in another order"),
        ("lr=0.1, clip=None", "clip=None, lr=0.1", "parameters are in another order"),
        ("clip=None", "clip=None, seed", "seed is new and required"),
        ("    norm: float\n", "", "StepResult: norm is gone"),
        ("loss: float\n    norm", "norm: float\n    loss", "fields are in another order"),
        ("bool = False", "bool = True", "skipped had the default False"),
        ("    @property\n", "", "rank: was a value, and is a function"),
        ("ValueError", "Exception", "Refused: is not a ValueError"),
        ("def convert", "def port", "library convert is gone"),
        ("keep:", "retain:", "convert: --keep is gone"),
        ("int = 3", "int = 4", "--keep had the default 3, and has 4"),
        ("int = 3", "bool = False", "--keep was one, and is switch"),
        ("source: str, target", "target: str, source", "arguments are in another order"),
    ],
)
def test_a_change_is_found(old, new, message):
    (found,) = breaks_after(old, new)
    assert message in found
