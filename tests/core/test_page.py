"""The page of `polymp compare --html`, as far as it can be checked without a browser."""

import base64
import hashlib
import math
import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from polymp.comparing.page import page
from polymp.comparing.result import Check, Comparison, LayerPair, Leftover
from polymp.comparing.trace import Record, Trace

HOSTILE = '</script><img src="x">\x1b[2J\r'


class Parser(HTMLParser):
    """Builds an element tree, and fails if an element is left open."""

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "input", "wbr"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(*comparisons):
    parser = Parser()
    parser.feed(page(comparisons).strip())
    return parser.tree.close()


def text(element):
    return "".join(element.itertext())


def trace(name, losses):
    return Trace(name, [Record(0, n, loss=loss) for n, loss in enumerate(losses, 1)], False)


def comparison(errors, losses=(3.0, 2.0, 1.0), other="paddle", prefix="block"):
    """Layers `block.N` against `layer.N`, with these forward errors and a tolerance of 1e-5."""
    modules = [(f"{prefix}.{n}", f"layer.{n}") for n in range(len(errors))]
    return Comparison(
        trace("torch", [3.0, 2.0, 1.0]),
        trace(other, losses),
        [Check(1, "forward", m, "output", e, 1e-5) for m, e in zip(modules, errors, strict=True)],
        pairs=[LayerPair(each, ("Conv2d", "Conv2D"), "order") for each in modules],
    )


def points(path):
    return [tuple(map(float, pair)) for pair in re.findall(r"([\d.]+),([\d.]+)", path.get("d"))]


def dots(document):
    """The height of each layer's dot from the top of the chart, by the anchor of its row."""
    links = document.findall(".//figure[@class='errors']//a")
    return {link.get("href")[1:]: float(link[0].get("cy")[:-1]) for link in links}


def test_the_page_opens_with_the_verdict_and_the_first_difference():
    failed = comparison([1e-7, 2e-3, 0.5])
    failed.cause, failed.notes, failed.questions = "A factor of 2.", ["A habit."], ["Which one?"]
    headline, verdict, *_ = parsed(failed).find("body")
    assert text(headline) == "The runs differ"
    assert {text(term): text(value) for term, value in verdict.find("dl")} == {
        "Step": "1",
        "Phase": "forward",
        "Layer in torch": "block.1",
        "Layer in paddle": "layer.1",
        "Tensor": "output",
        "Error": "2.0e-03",
        "Tolerance": "1.0e-05",
    }
    remarks = ["Likely cause: A factor of 2.", "Question: Which one?", "Note: A habit."]
    assert [text(each) for each in verdict.findall("p")] == remarks
    headline, verdict, *_ = parsed(comparison([1e-7])).find("body")
    assert (text(headline), text(verdict)[:13]) == ("The runs agree", "No difference")


def test_one_failure_among_several_runs_is_the_headline_and_each_run_has_a_curve():
    document = parsed(comparison([0.0], (3.0, 3.0, 3.0)), comparison([1.0], other="oneflow"))
    assert text(document.find(".//h1")) == "The runs differ"
    heights = [
        [y for _, y in points(document.find(f".//path[@class='run{n}']"))][1:] for n in range(3)
    ]
    assert heights == [[0, 50, 100], [0, 0, 0], [0, 50, 100]]
    assert list(dots(document)) == [row.get("id") for row in document.findall(".//tr[@id]")]


def test_only_the_phases_that_were_reached_have_a_plot():
    result = comparison([1e-7, 1.0, 1.0])
    later = ("backward", "optimizer")
    result.checks += [
        Check(1, each, result.pairs[0].modules, "weight", 1.0, 1e-5) for each in later
    ]
    document = parsed(result)
    phases = {text(row[0]): text(row[1]) for row in document.find(".//section//tbody")}
    assert [phases[each] for each in later] == ["not reached"] * 2
    assert list(map(text, document.findall(".//figure[@class='errors']/figcaption"))) == ["Forward"]
    assert len(dots(document)) == 3


def test_errors_are_plotted_on_a_logarithmic_scale_against_the_tolerance():
    document = parsed(comparison([0.0, 1e-7, 1e-6, 1e-5, 1e-3, math.inf, math.nan]))
    zero, e7, e6, e5, e3, infinite, nan = (y for _, y in sorted(dots(document).items()))
    assert {y for _, y in points(document.find(".//path[@class='tolerance']"))} == {e5}
    assert 100 == zero > e7 > e6 > e5 > e3 > infinite == nan == 0
    assert e5 - e3 == pytest.approx(2 * (e7 - e6), abs=0.05)


def test_the_table_gives_the_filter_what_it_reads():
    result = comparison([1e-7] * 400 + [1.0, 1e-7, 1.0])
    result.leftovers = [Leftover("paddle", "act", "ReLU")]
    document = parsed(result)
    rows = document.findall(".//*[@class='pairs']//tbody/tr")
    assert len(rows) == len(dots(document)) == 403
    assert [n for n, row in enumerate(rows) if "data-differs" in row.attrib] == [400, 402]
    assert rows[7].get("data-words") == "block.7 layer.7 Conv2d / Conv2D"
    assert text(rows[400].find("td[@class='first']")) == "1.0e+00> 1.0e-05"
    controls = document.find(".//*[@class='pairs']/*[@class='filter']")
    assert [each.get("type") for each in controls.iter("input")] == ["search", "checkbox"]
    assert [text(cell) for cell in document.find(".//details//tbody/tr")] == [
        "paddle",
        "act",
        "ReLU",
    ]


def test_names_stay_text_and_the_page_fetches_nothing():
    result = comparison([1.0], other=HOSTILE, prefix=HOSTILE)
    result.cause, result.notes, result.questions = HOSTILE, [HOSTILE], [HOSTILE]
    result.leftovers = [Leftover(HOSTILE, HOSTILE, HOSTILE)]
    document, source = parsed(result), page([result])
    assert source.replace("\n", "").isprintable()
    assert text(document.find(".//dd/code")) == r'</script><img src="x">\x1b[2J\r.0'
    assert not re.search(r"<img|<link|url\(|@import|https?:|href=\"[^#]", source)
    (script,) = document.iter("script")
    digest = base64.b64encode(hashlib.sha256(script.text.encode()).digest()).decode()
    policy = document.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith("default-src 'none'")
    assert f"script-src 'sha256-{digest}'" in policy


@pytest.mark.parametrize(
    "losses",
    [[2.0], [0.0, 0.0], [-1e38, 1e38], [1.0, math.nan, 1.0, math.inf], [math.nan], range(5000)],
)
@pytest.mark.parametrize("errors", [[], [0.0], [math.nan], [1e-300, 1e300]])
def test_every_mark_lies_within_its_chart(losses, errors):
    result = comparison(errors, losses)
    result.reference = trace("torch", losses)
    document = parsed(result)
    places = [n for path in document.iter("path") for n in re.findall(r"[^M ,]+", path.get("d"))]
    places += [dot.get(axis)[:-1] for dot in document.iter("circle") for axis in ("cx", "cy")]
    assert all(0 <= float(place) <= 100 for place in places)
    assert len(places) < 5000
    assert ("No loss is finite" in text(document)) != any(map(math.isfinite, losses))
