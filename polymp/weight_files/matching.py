"""Finding, for each tensor of a model, the tensor of a file that fills it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from polymp.interfaces.types import Array, Module
from polymp.native import walking
from polymp.native.splits import local_shard
from polymp.weight_files import grouping, names, values
from polymp.weight_files.files import Stored, WeightFile
from polymp.weight_files.grouping import Candidate
from polymp.weight_files.names import Renames
from polymp.weight_files.report import WeightReport
from polymp.weights import entries
from polymp.weights.entries import ModelEntry, StoredForm


@dataclass(frozen=True)
class Match:
    """A model's tensor, with the file's tensor that fills it and the form that it has there."""

    entry: ModelEntry
    form: StoredForm
    stored: Stored

    def neutral(self) -> Array:
        return self.form.to_neutral(self.stored[...], self.entry.shape)

    def local_shard(self) -> Array:
        """Return this rank's shard in the layer's form, reading only that if the forms agree."""
        layer_form, split = self.entry.layer_form, self.entry.slot.split
        form = self.form
        if (layer_form.transposed, layer_form.flattened) == (form.transposed, form.flattened):
            return local_shard(self.stored, split)
        return local_shard(layer_form.from_neutral(self.neutral()), split)


@dataclass
class Fit:
    """How a file fits a model, when it is read in one framework's layout."""

    report: WeightReport = field(default_factory=WeightReport)
    matches: dict[int, Match] = field(default_factory=dict)
    """By the `id` of the model's tensor."""
    counters: list[tuple[Module, Stored]] = field(default_factory=list)
    """The file's batch counters for layers that have none."""
    misfits: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def problems(self, strict: bool = True) -> dict[str, list[str]]:
        """Return what stands in the way of loading, by kind."""
        leftovers = {"missing": self.report.missing, "unexpected": self.report.unexpected}
        found = {**(leftovers if strict else {}), **self.misfits}
        return {kind: cases for kind, cases in found.items() if cases}


def fit(
    model: Module,
    model_entries: list[ModelEntry],
    file: WeightFile,
    framework: str,
    rename: Renames | None,
) -> Fit:
    """Match a file's tensors, taken to be in `framework`'s layout, to the model's."""
    prefix = names.wrapper_prefix([entry.name for entry in model_entries])
    forms = [(entry, form) for entry in model_entries if (form := entry.form_in(framework))]
    wanted = {form.name.removeprefix(prefix) for _, form in forms}
    given, regrouped = _candidates(file, framework, rename, wanted)
    offered = {prefix + name: each for name, each in (regrouped | given).items()}
    result = Fit()
    used: dict[str, Fraction] = defaultdict(Fraction)
    for entry, form in forms:
        if candidate := offered.get(form.name):
            _add(result, Match(entry, form, candidate.stored), candidate)
            for origin in candidate.origins:
                used[origin] += candidate.share
    report = result.report
    copied = set(report.copied)
    for entry in model_entries:
        if entry.slot.name not in copied:
            _list_for_absent(entry, result).append(entry.slot.name)
    for name, layer in entries.carried_counters(model_entries).items():
        if candidate := offered.get(name):
            result.counters.append((layer, candidate.stored))
            report.counters.append(name)
            used[candidate.origin] += 1
    # Older files hold buffers that the model now computes itself, and does not save.
    computed = {
        entries.without_wrappers(slot.name) for slot in walking.slots(model) if not slot.persistent
    }
    report.unexpected = sorted(
        each.origin
        for name, each in given.items()
        if used[each.origin] < 1 and prefix + name not in computed
    )
    return result


def _candidates(
    file: WeightFile, framework: str, rename: Renames | None, wanted: Collection[str]
) -> tuple[dict[str, Candidate], dict[str, Candidate]]:
    """Return the file's tensors after renaming, and those that regrouping would add."""
    wrapper = names.wrapper_prefix(file.tensors)
    own = {name: Candidate(stored, (name,)) for name, stored in file.tensors.items()}
    # Rules may name the parts of a packed tensor. A function sees only names that the file has.
    parts = grouping.in_any_grouping(own, framework) if isinstance(rename, Mapping) else own
    new_names = names.renamed(own, rename, wrapper, also=parts.keys() - own.keys())
    given = grouping.with_flat_names(
        {new: own[old] for new, old in new_names.items() if old in own}
    )
    regrouped = grouping.in_any_grouping(given, framework) | {
        new: parts[old] for new, old in new_names.items() if old not in own
    }
    # A tensor that was dropped, or that fills the model under its own name, fills nothing else.
    spare = {each.origin for name, each in given.items() if name not in wanted}
    return given, {name: each for name, each in regrouped.items() if spare >= set(each.origins)}


def _add(result: Fit, match: Match, candidate: Candidate) -> None:
    entry, origin, misfits = match.entry, candidate.origin, result.misfits
    dtypes = match.stored.dtype.name, values.dtype_of(entry.slot.tensor)
    shapes = tuple(match.stored.shape), match.form.shape(entry.shape)
    first = result.matches.setdefault(id(entry.slot.tensor), match)
    described = origin if candidate.share == 1 else f"a third of {origin}"
    if shapes[0] != shapes[1]:
        misfits["misshapen"].append(f"{described} is {shapes[0]}, not {shapes[1]}")
    elif values.family(dtypes[0]) != values.family(dtypes[1]):
        misfits["of the wrong type"].append(f"{origin} is {dtypes[0]}, not {dtypes[1]}")
    elif first is not match and "misshapen" not in misfits and _differ(first, match):
        misfits["tied, but unequal"].append(f"{first.form.name} and {origin}")
    transposed = candidate.transposed ^ match.form.transposed ^ entry.layer_form.transposed
    result.report.note(origin, entry.slot.name, transposed, dtypes)


def _list_for_absent(entry: ModelEntry, result: Fit) -> list[str]:
    """Return the report's list in which a tensor belongs if the file does not have it."""
    if id(entry.slot.tensor) in result.matches:
        return result.report.tied
    return result.report.counters if entry.is_counter else result.report.missing


def _differ(first: Match, second: Match) -> bool:
    one, other = (match.entry.layer_form.from_neutral(match.neutral()) for match in (first, second))
    return one.tobytes() != other.astype(one.dtype).tobytes()
