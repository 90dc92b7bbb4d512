"""Describes polymp's public surface as JSON, and finds what a later version has broken.

`python surface.py REFERENCE` prints the description of the installed polymp, for the names that the
page REFERENCE lists. It finds each name as a user would.
"""

import dataclasses
import inspect
import json
import re
import sys
from pathlib import Path

import typer

import polymp.cli
import polymp.models
import polymp.testing

REQUIRED = "required"
VARIADIC = ("var_positional", "var_keyword")
BY_NAME = ("keyword_only", "var_keyword")
# Users get instances of these classes and never call them, so their constructors may change.
NEVER_CALLED = {"Checkpoint", "EvalResult", "Mesh", "StepResult", "Tensor", "WeightReport"}
INTERNAL_FIELDS = {"Mesh.random"}


def listed_names(page):
    """The dotted name of each entry and member on a reference page, and each command."""
    names, package, owner = ["backend", "backend.name", "backend.version"], "", ""
    for line in page.splitlines():
        if line.startswith("## "):
            package = line[3:] + "." if line.startswith("## polymp") else ""
        elif command := re.match(r"- `(polymp [\w-]+)", line):
            names.append(command[1])
        elif entry := re.match(r"- `([\w.*]+)", line):
            owner = entry[1].replace("mesh.*_group", "group")
            if not owner.startswith("polymp."):
                owner = package + owner
                names.append(owner)
        elif member := re.match(r"  - `(\w+)", line):
            names.append(f"{owner}.{member[1]}")
    return names


def installed_roots():
    """What each dotted name starts from. The last three have no public class to import."""
    group = polymp.init().world_group
    with polymp.record(polymp.nn.Identity()) as recording:
        return {
            "polymp": polymp,
            "backend": polymp.backend(),
            "group": group,
            "recording": recording,
        }


def describe(names, roots, app):
    """The description of each name that exists, among the objects `roots` or the commands."""
    commands, found = typer.main.get_command(app).commands, {}
    for name in names:
        if " " not in name:
            found[name] = describe_name(name, roots)
        elif command := commands.get(name.split()[1]):
            found[name] = describe_command(command)
    return {name: entry for name, entry in found.items() if entry}


def describe_name(name, roots):
    root, *path = name.split(".")
    thing = roots[root]
    for part in path:
        if not hasattr(thing, part):
            # A dataclass field without a default exists only on instances.
            is_field = part in getattr(thing, "__dataclass_fields__", ())
            return {"kind": "value"} if is_field else None
        thing = getattr(thing, part)
    if inspect.isroutine(thing):
        return {"kind": "function", "parameters": parameters(thing)}
    if not inspect.isclass(thing):
        return {"kind": "value"}
    entry = {"kind": "class"}
    if issubclass(thing, Exception):
        entry["bases"] = [base.__name__ for base in thing.__mro__[1:-3]]
    elif thing.__name__ not in NEVER_CALLED and name != "polymp.nn.Module":
        # Each framework's module class has another signature, which polymp does not promise.
        is_inherited = thing.__init__ is polymp.nn.Module.__init__
        entry["parameters"] = [] if is_inherited else parameters(thing.__init__)
    if dataclasses.is_dataclass(thing):
        entry["fields"] = fields(thing)
    return entry


def parameters(function):
    """`[name, kind, default]` for each parameter."""
    return [
        [each.name, each.kind.name.lower(), shown(each.default, each.default is each.empty)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def fields(kind):
    rows, missing = [], dataclasses.MISSING
    for each in dataclasses.fields(kind):
        default = each.default if each.default_factory is missing else each.default_factory()
        if not each.name.startswith("_") and f"{kind.__name__}.{each.name}" not in INTERNAL_FIELDS:
            rows.append([each.name, "field", shown(default, default is missing)])
    return rows


def describe_command(command):
    arguments, flags = [], []
    for each in command.params:
        default = shown(each.default, each.required)
        if each.param_type_name == "argument":
            arguments.append([each.name, "many" if each.nargs == -1 else "one", default])
        elif not each.hidden:
            kind = "switch" if each.is_flag else "many" if each.multiple else "one"
            flags += [[spelling, kind, default] for spelling in each.opts + each.secondary_opts]
    return {"kind": "command", "arguments": arguments, "flags": flags}


def shown(default, is_required):
    return REQUIRED if is_required else repr(default)


def breaks(released, current):
    """One line for each way in which code written for `released` could fail on `current`."""
    found = []
    for name, old in released.items():
        if name in current:
            found += [f"{name}: {each}" for each in entry_breaks(old, current[name])]
        else:
            found.append(f"{name} is gone")
    return found


def unlisted(found, changelog):
    """The breaks that no row under "Breaking changes" names."""
    sections = re.findall(r"^### Breaking changes\n(.*?)(?=^#|\Z)", changelog, re.M | re.S)
    cells = re.findall(r"^\|(.*?)\|", "".join(sections), re.M)
    listed = [re.findall(r"`(.*?)`", cell) for cell in cells]

    def covers(row, line):
        name, _, change = line.removesuffix(" is gone").partition(": ")
        return row[:1] == [name] and (not row[1:] or change.partition(" ")[0] in row[1:])

    return [line for line in found if not any(covers(row, line) for row in listed)]


def entry_breaks(old, new):
    if old["kind"] != new["kind"]:
        yield f"was a {old['kind']}, and is a {new['kind']}"
        return
    for base in old.get("bases", ()):
        if base not in new.get("bases", ()):
            yield f"is not a {base}"
    for section in ("parameters", "fields", "arguments", "flags"):
        if section in old:
            yield from row_breaks(section, old[section], new.get(section, []))


def row_breaks(section, old, new):
    before, after = ({name: rest for name, *rest in rows} for rows in (old, new))
    for name, (kind, default) in before.items():
        if name not in after:
            yield f"{name} is gone"
        elif after[name][0] != kind:
            yield f"{name} was {kind}, and is {after[name][0]}"
        elif default not in (REQUIRED, after[name][1]):
            yield f"{name} had the default {default}, and has {after[name][1]}"
    for name, (kind, default) in after.items():
        # Where users call a dataclass, its new field is also a new parameter.
        is_optional = default != REQUIRED or kind in (*VARIADIC, "field")
        if name not in before and not is_optional:
            yield f"{name} is new and required"
    if section != "flags" and before.keys() <= after.keys():
        kept = [name for name in after if name in before]
        by_position = [name for name, kind, _ in old if kind not in BY_NAME]
        if kept != list(before) or list(after)[: len(by_position)] != by_position:
            yield f"the {section} are in another order"


if __name__ == "__main__":
    names = listed_names(Path(sys.argv[1]).read_text())
    surface = describe(names, installed_roots(), polymp.cli.app)
    assert list(surface) == names, f"Not installed: {set(names) - set(surface)}"
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in surface.items())
    print("{\n" + ",\n".join(lines) + "\n}")
