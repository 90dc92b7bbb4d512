"""A ported model's folder is data: however it is changed, it gives a model or a `SetupError`."""

import json
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import polymp
from polymp.porting import folder as layout
from polymp.porting import reading, writing
from polymp.porting.folder import PROGRAM, Capture, ModelFolder, write_folder
from polymp.porting.loading import load_model
from polymp.porting.program import TensorInfo
from polymp.weight_files import files

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-1"
LATEST = FIXTURE.with_name("model-2")
FILES = sorted(path.name for path in FIXTURE.iterdir())
MUTATIONS = 100
NAMES = [
    "", ".", "a.b", "0", "\x1b[2J", "\ud800", "a" * 2000, "__class__", "forward", "training",
    "_parameters", "weight", "bias", "items", "lambda", "__import__('os').mkdir('ran')",
]  # fmt: skip
ODD_VALUES = [
    *NAMES, None, True, -1, 0, 1, 3, 2**40, 10**30, 0.5, math.nan, math.inf, [], {}, [[]], [None],
    {"alias": ""}, {"name": "unknown"}, {"stored": "weight"}, {"size": ["ids", 9]},
    {"*": ["a", 2**40]}, {"//": [1, 0]}, "buffer", "constant", "parameter", "int16", "Conv2d",
]  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "model"))


def original(fixture=FIXTURE):
    return json.loads((fixture / PROGRAM).read_text())


def places(content):
    """Yield every container in the JSON with each of its keys."""
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], (dict, list)):
            yield from places(content[key])


def mutate(content, chance, sections=("signature", "classes", "layers", "tensors", None)):
    """Change one place, and say how. A value from a like place gets past the checks of types."""
    section = chance.choice(sections)
    holder, key = chance.choice([*places(content[section] if section else content)])
    way = chance.choice(["odd", "alike", "alike", "delete", "rename"])
    if way == "delete":
        del holder[key]
    elif way == "rename" and isinstance(holder, dict):
        new = key[: key.rfind(".") + 1] + chance.choice(NAMES)
        items = [(new if each == key else each, value) for each, value in holder.items()]
        holder.clear()
        holder.update(items)
        way = f"renamed to {new!r:.50}"
    else:
        alike = [h[k] for h, k in places(content) if k == key or h is holder]
        holder[key] = json.loads(json.dumps(chance.choice(alike if way == "alike" else ODD_VALUES)))
        way = f"set to {holder[key]!r:.100}"
    return f"{section}: {key!r} {way}"


def load_with(folder, content):
    if "checksum" in content:
        content["checksum"] = writing.checksum_of(content)
    (folder / PROGRAM).write_text(json.dumps(content))
    return load_model(folder)


@pytest.mark.parametrize("fixture", [FIXTURE, LATEST])
def test_any_change_of_the_program_gives_a_model_or_a_refusal(fixture, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(fixture, tmp_path / "model"))
    monkeypatch.chdir(folder)
    refused = 0
    for seed in range(MUTATIONS):
        change = mutate(content := original(fixture), random.Random(seed))
        try:
            load_with(folder, content)
        except polymp.SetupError as error:
            assert str(error).isprintable(), change  # noqa: PT017
            refused += 1
        except Exception as error:
            raise AssertionError(f"Seed {seed}, {change}") from error
        else:
            program = ModelFolder(folder).program
            text = writing.to_text(program)
            assert writing.to_text(reading.from_json(json.loads(text), "again")) == text, change
    assert MUTATIONS / 2 < refused < MUTATIONS
    assert sorted(path.name for path in folder.iterdir()) == FILES


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_or_missing_is_named(folder, name):
    data = (folder / name).read_bytes().rstrip(b"\n" if name == PROGRAM else b"")
    for length in (0, 7, len(data) - 1, *random.Random(0).sample(range(len(data)), 5)):
        (folder / name).write_bytes(data[:length])
        with pytest.raises(polymp.SetupError, match=name):
            load_model(folder, check=True)
    (folder / name).unlink()
    with pytest.raises(polymp.SetupError, match=name):
        load_model(folder, check=True)


@pytest.mark.filterwarnings("ignore:Tensors whose dtype")
@pytest.mark.parametrize("name", sorted(set(FILES) - {PROGRAM}))
def test_a_flipped_bit_is_refused_or_changes_no_tensor(folder, name):
    data, chance, expected = (folder / name).read_bytes(), random.Random(0), contents(folder)
    header = 8 + int.from_bytes(data[:8], "little")
    for place in (*chance.sample(range(header), 30), *chance.sample(range(header, len(data)), 10)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << chance.randrange(8)
        (folder / name).write_bytes(damaged)
        try:
            found = contents(folder)
        except polymp.SetupError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert place < header
            np.testing.assert_equal(vars(found), vars(expected))


def contents(folder):
    opened = ModelFolder(folder)
    names = [name for name, info in opened.program.tensors.items() if isinstance(info, TensorInfo)]
    return Capture(opened.program, {name: opened.read(name) for name in names}, opened.sample(), [])


@pytest.mark.parametrize("fixture", [FIXTURE, LATEST])
def test_what_is_read_is_written_back_the_same(fixture, tmp_path):
    write_folder(tmp_path / "copy", contents(fixture), overwrite=False)
    np.testing.assert_equal(vars(contents(tmp_path / "copy")), vars(contents(fixture)))


def test_a_changed_digit_is_refused_and_other_spacing_is_not(tmp_path):
    folder = Path(shutil.copytree(LATEST, tmp_path / "model"))
    text = (folder / PROGRAM).read_text()
    digits = [at for at, each in enumerate(text) if each.isdigit()]
    for at in text.index('"version": 2') + 11, *random.Random(0).sample(digits, 60):
        (folder / PROGRAM).write_text(f"{text[:at]}{(int(text[at]) - 1) % 10}{text[at + 1 :]}")
        with pytest.raises(polymp.SetupError, match=PROGRAM):
            ModelFolder(folder)
    (folder / PROGRAM).write_text(
        json.dumps(json.loads(text), indent=4), "utf-8-sig", newline="\r\n"
    )
    assert ModelFolder(folder).program == ModelFolder(LATEST).program


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_what_was_there(folder, monkeypatch, failure):
    def fail_at_the_last(path, *rest):
        if path.name == layout.SAMPLE:
            raise failure
        write(path, *rest)

    write, capture = files.write_safetensors, contents(folder)
    capture = replace(capture, tensors={name: x * 0 for name, x in capture.tensors.items()})
    monkeypatch.setattr(files, "write_safetensors", fail_at_the_last)
    for destination in (folder, folder.with_name("new")):
        with pytest.raises(polymp.SetupError if isinstance(failure, OSError) else type(failure)):
            write_folder(destination, capture, overwrite=True)
    assert [*folder.parent.iterdir()] == [folder]
    assert all((folder / name).read_bytes() == (FIXTURE / name).read_bytes() for name in FILES)


def test_a_newer_an_oversized_or_a_too_deep_program_is_refused(folder):
    with pytest.raises(polymp.SetupError, match=r"version 3.*Upgrade polymp"):
        load_with(folder, original() | {"version": 3, "new": []})
    (folder / PROGRAM).write_text("[" * 100_000)
    with pytest.raises(polymp.SetupError, match="nests deeper"):
        load_model(folder)
    with (folder / PROGRAM).open("wb") as file:
        file.truncate(2**40)  # a sparse file, which takes no room
    with pytest.raises(polymp.SetupError, match="larger than the limit"):
        load_model(folder)


def test_a_small_program_cannot_describe_a_huge_model(folder):
    content = original()
    holder = {"kind": len(content["classes"])}
    content["classes"].append({"name": "Holder"})
    content["layers"]["level0"] = holder
    for level in range(1, 50):  # each holds the one before it twice
        content["layers"][f"level{level}"] = holder
        content["layers"] |= {f"level{level}.{k}": {"alias": f"level{level - 1}"} for k in "ab"}
    with pytest.raises(polymp.SetupError, match="too many layers"):
        load_with(folder, content)
    content = original()
    content["layers"]["head"]["options"]["in_features"] = 2**40
    with pytest.raises(polymp.SetupError, match="sizes are not its weight's"):
        load_with(folder, content)
    content["tensors"]["head.weight"] = content["tensors"]["embedding.weight"] | {
        "shape": [20, 2**40]
    }
    with pytest.raises(polymp.SetupError, match=r"no float32 head\.weight of shape"):
        load_with(folder, content)


def test_a_chain_of_shared_layers_cannot_nest_without_limit(folder):
    content = original()
    holder = {"kind": len(content["classes"])}
    content["classes"].append({"name": "Holder"})
    content["layers"]["level0"] = holder
    for level in range(1, 400):
        content["layers"] |= {
            f"level{level}": holder,
            f"level{level}.a": {"alias": f"level{level - 1}"},
        }
    with pytest.raises(polymp.SetupError, match="nests too deeply"):
        load_with(folder, content)


@pytest.mark.parametrize(
    ("name", "role"), [("parts.norm.bias", "buffer"), ("parts.norm.running_var", "parameter")]
)
def test_a_stock_layers_tensors_keep_their_roles(folder, name, role):
    content = original()
    content["tensors"][name]["role"] = role
    with pytest.raises(polymp.SetupError, match=f"{name}.*it is a {role}"):
        load_with(folder, content)


@pytest.mark.parametrize("formula", [{"*": ["a", 2**40]}, {"*": [[0], 2**40]}, {"+": [None, 1]}])
def test_a_formula_takes_only_numbers(folder, formula):
    content = original()
    next(h for h, key in places(content["classes"]) if key == "result")["result"] = formula
    with pytest.raises(polymp.SetupError, match="is no number"):
        load_with(folder, content)
