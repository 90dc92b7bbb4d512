"""Writes docs/reference.md from the code. A test holds the two together."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import polymp
from polymp import cli, models, nn, ops, testing
from polymp.comparing.recording.loops import Recording
from polymp.interfaces.collectives import Collectives

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
INTRODUCTION = """# Reference

What this page lists is public, and stays in every later release; so do the documented variables and
file formats. Anything else may change, including the contracts for writing a backend. Layers and
functions have the meaning of PyTorch's of the same name, unless they say otherwise.
"""
# These have no underscore because other parts of polymp call them.
INTERNAL = {
    "extra_repr", "forward", "moments", "note", "prepare", "check_state_dict", "random",
    "check_tensor_parallel", "check_pipeline", "rotary_frequencies", "allocate", "start_sum_",
    "all_gather_shards_", "start_all_gather", "on_host",
}  # fmt: skip


def signature(function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def summary(thing):
    return " ".join((thing.__doc__ or "").split("\n\n")[0].split())


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("polymp")]
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {each.name: None for each in fields if kind in RESULTS}
    found |= {name: value for base in reversed(own) for name, value in vars(base).items()}
    for name, value in found.items():
        if name[0] == "_" or name in INTERNAL:
            continue
        if inspect.isfunction(value) or isinstance(value, staticmethod):
            yield f"  - `{name}{signature(getattr(kind, name))}` {summary(value)}".rstrip()
        elif isinstance(value, property) or kind in RESULTS:
            yield f"  - `{name}` {summary(value) if isinstance(value, property) else ''}".rstrip()


RESULTS = (
    polymp.Mesh,
    polymp.StepResult,
    polymp.EvalResult,
    polymp.Checkpoint,
    polymp.WeightReport,
)
NEVER_CALLED = (*RESULTS, polymp.Tensor, Collectives, Recording)


def entry(name, thing):
    if thing is nn.Module:
        return ["- `Module` The framework's own module class."]
    if inspect.ismodule(thing):
        return []
    assert thing.__doc__, f"{name} has no docstring."
    is_class = inspect.isclass(thing)
    if thing in NEVER_CALLED or (is_class and issubclass(thing, Exception)):
        call = ""
    else:
        call = signature(thing.__init__ if is_class else thing)
    return [f"- `{name}{call}` {summary(thing)}", *(members(thing) if is_class else ())]


def page():
    lines = [INTRODUCTION]
    for package in polymp, nn, ops, models, testing:
        lines.append(f"## {package.__name__}\n")
        for name in sorted(package.__all__, key=str.lower):
            lines += entry(name, getattr(package, name))
        lines.append("")
    lines += ["## Objects that these give\n", *entry("mesh.*_group", Collectives)]
    lines += [*entry("recording", Recording), "- `polymp.backend()` has `name` and `version`."]
    lines.append("\n## Commands\n")
    for name, command in typer.main.get_command(cli.app).commands.items():
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        flags = [re.sub(r"^\w+", lambda m: m[0].upper(), each.opts[0]) for each in shown]
        lines.append(f"- `polymp {name} {' '.join(flags)}` {command.help}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
