"""The report of what loading, saving or converting weights did."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from polymp.support import listing


@dataclass
class WeightReport:
    """What `load_weights` or `save_weights` did to each tensor, as lists of names.

    `str(report)` is a summary.

    Attributes:
        copied: Every tensor that was loaded or written, under its name at the destination.
        transposed: The matrices that were transposed on the way.
        renamed: The tensors whose name changed, each as "old -> new".
        cast: The tensors whose dtype changed, each as "name (old -> new)".
        tied: The tied weights that were filled through another of their names.
        counters: The batch counters (`num_batches_tracked`) that only one side has.
        without_rule: The tensors that were copied as they are because no rule covers them, each as
            "name (layer type)".
        missing: The model's tensors that the file lacks, which `strict=False` lets pass.
        unexpected: The file's tensors that the model lacks, which `strict=False` lets pass.

    Example:
        >>> weights = {"weight": np.ones((1, 2), "float16")}
        >>> print(polymp.load_weights(nn.Linear(2, 1), weights, strict=False))
        1 tensors copied
          1 cast: weight (float16 -> float32)
          1 missing: bias
    """

    copied: list[str] = field(default_factory=list)
    transposed: list[str] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    counters: list[str] = field(default_factory=list)
    without_rule: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def note(self, old: str, new: str, transposed: bool, dtypes: tuple[str, str]) -> None:
        """Record that the tensor `old` was copied to `new`, from and to these dtypes."""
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
