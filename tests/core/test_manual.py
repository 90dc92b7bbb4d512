"""The manual against the code."""

import re
import runpy
import sys
from importlib import resources
from pathlib import Path

from polymp import registry
from polymp.cli.doctor import capability_page

ROOT = Path(__file__).parents[2]


def test_the_public_surface_is_that_of_the_reference():
    reference = runpy.run_path(Path(__file__).with_name("reference.py"))
    assert reference["page"]() == reference["PAGE"].read_text()
    assert resources.files("polymp").joinpath("py.typed").is_file()


def test_the_capability_table_is_current(monkeypatch):
    registry.specs()
    monkeypatch.setattr(sys.modules["polymp_torch.capabilities"], "cpu_flags", frozenset)
    assert (ROOT / "docs" / "capabilities.md").read_text().rstrip().endswith(capability_page())


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, (page.name, target, anchor)
