"""Building HTML in which text is escaped unless it is marked as markup."""

from __future__ import annotations

import html
import math

from polymp.recording.result import shown
from polymp.support.listing import printable


class Html(str):
    """Finished markup. Any other string counts as text."""


def element(tag: str, *children: str, **attributes: object) -> Html:
    """Return an element. `class_` is written as `class`, and `data_x` as `data-x`.

    An attribute whose value is None is left out.
    """
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    closing = "" if tag == "input" else f"</{tag}>"
    return Html(f"<{tag}{written}>{joined(*children)}{closing}")


def joined(*children: str) -> Html:
    return Html("".join(each if isinstance(each, Html) else _escaped(each) for each in children))


def layer_name(module: str) -> Html:
    """Return a layer's name, which a narrow column may break after its dots."""
    return element("code", Html(_escaped(shown(module)).replace(".", ".<wbr>")))


def number(value: float) -> str:
    """Format an error or a tolerance."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "\N{INFINITY}"
    return f"{value:.1e}" if value else "0"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
