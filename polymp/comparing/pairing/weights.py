"""A model's weights and buffers as the pairing sees them."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace

from polymp.comparing import views
from polymp.comparing.pairing.hints import Hints, full_name
from polymp.comparing.pairing.outline import Outline
from polymp.comparing.result import Basis
from polymp.comparing.trace import Item, Kind, Record


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight or buffer of one run, in one of its views."""

    outline: Outline
    stored: Item
    """The whole tensor in step 0."""
    place: tuple[int, ...]
    """Sorts weights by when their layer runs."""
    group: Hashable
    """From `Hints.group`."""
    view: str = ""

    def at(self, record: Record, kind: Kind | None = None) -> Item | None:
        """Return the tensor in a step, or with `kind` its gradient."""
        key = kind or self.stored.kind, self.stored.module, self.stored.name
        return record.find(key, self.view)

    @functools.cached_property
    def initial(self) -> Item:
        return self.stored.seen_as(self.view) or self.stored

    @property
    def gradient(self) -> Item | None:
        return self.at(self.outline.first, "weight_grad")

    @property
    def name(self) -> str:
        return full_name(self.stored.module, self.stored.name)

    @property
    def third(self) -> str:
        return next((third for third in views.THIRDS if self.view.endswith(third)), "")

    @property
    def label(self) -> str:
        """What reports call the tensor within its layer."""
        return f"{self.stored.name} ({self.third})" if self.third else self.stored.name

    @property
    def title(self) -> str:
        return full_name(self.stored.module, self.label)

    @property
    def handle(self) -> str:
        """What a user would call it in a flag: its layer, if that is a stock one."""
        return self.stored.module if self.kind and self.stored.module else self.name

    @property
    def holder(self) -> tuple[str, str]:
        """The layer, of which each third of a packed one counts as a linear layer by itself."""
        return self.stored.module, self.third

    @property
    def kind(self) -> str:
        return "linear" if self.third else self.outline.layer(self.stored.module).kind

    @property
    def role(self) -> str:
        if not self.third:
            return self.stored.name
        return "weight" if len(self.stored.shape or ()) == 2 else "bias"

    @functools.cached_property
    def is_constant(self) -> bool:
        """Whether it is a buffer that the first step leaves alone, such as a mask or a table."""
        later = self.at(self.outline.first) or self.initial
        is_same = not self.initial.sketch.error(later.sketch)
        return self.stored.kind == "buffer" and not self.kind and is_same

    def thirds(self) -> list[Weight]:
        found = (view for view in self.stored.views if view.endswith(views.THIRDS))
        return [replace(self, view=v, place=(*self.place, n)) for n, v in enumerate(found)]

    def arrangements(self) -> list[Weight]:
        """Return the tensor as it is, and in the views that count as the same weight."""
        later = self.at(self.outline.first)
        allowed = {views.TRANSPOSED, views.SQUEEZED}.intersection(later.views if later else ())
        return [self, *(replace(self, view=view) for view in sorted(allowed))]


@dataclass(frozen=True, eq=False)
class WeightPair:
    sides: tuple[Weight, Weight]
    basis: Basis

    @property
    def modules(self) -> tuple[str, str]:
        return self.sides[0].stored.module, self.sides[1].stored.module

    @property
    def label(self) -> str:
        return " / ".join(dict.fromkeys(weight.label for weight in self.sides))


def weights_of(outline: Outline, hints: Hints, side: int) -> list[Weight]:
    """List the tensors of the reference (side 0) or of the other model, by the order of calls."""
    found = []
    for item in outline.stored:
        group = hints.group(full_name(item.module, item.name), side)
        found.append(Weight(outline, item, outline.place(item.module), group))
    return sorted(found, key=lambda weight: weight.place)
