"""What a conversion did."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from polymp.support import listing


@dataclass
class WeightReport:
    """`str(report)` is a summary. Each list holds names of tensors."""

    copied: list[str] = field(default_factory=list)
    transposed: list[str] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    """Filled through another of their names."""
    counters: list[str] = field(default_factory=list)
    """Batch counters that only one side has."""
    without_rule: list[str] = field(default_factory=list)
    """Copied as they are, each with its layer's type."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def note(self, old: str, new: str, transposed: bool, dtypes: tuple[str, str]) -> None:
        self.copied.append(new)
        if transposed:
            self.transposed.append(new)
        if old != new:
            self.renamed.append(f"{old} -> {new}")
        if dtypes[0] != dtypes[1]:
            self.cast.append(f"{new} ({dtypes[0]} -> {dtypes[1]})")

    def __str__(self) -> str:
        lines = [f"{len(self.copied)} tensors copied"]
        for each in fields(self)[1:]:
            if names := getattr(self, each.name):
                title = each.name.replace("_", " ")
                lines.append(f"  {len(names)} {title}: {listing.abridged(names, 3)}")
        return "\n".join(lines)
