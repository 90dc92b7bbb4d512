"""A folder gives its data and nothing else, and says what it left out."""

import contextlib
import gzip
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from polymp import SetupError
from polymp.cli.logs import JsonLog
from polymp.data.sources import Source
from polymp.data.text import text_pieces

FIXTURES = Path(__file__).parents[1] / "fixtures"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
STEP = {"loss": 5.5, "lr": 1e-05, "grad_norm": float("inf"), "skipped": False, "seconds": 0.1}
NOBODY = 65534


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read(folder, own_outputs=(), split=None):
    source = Source.find(folder, own_outputs, split)
    return [text for _, text in text_pieces(source.records(), source.name)], source.notices()


def test_only_a_data_sets_training_split_is_trained_on(tmp_path):
    names = "data/train-00000-of-00001.csv", "data/validation.csv", "Test/part.csv"
    fill(tmp_path, {name: f"text\n{number}" for number, name in enumerate(names)})
    texts, notices = read(tmp_path, split="train")
    assert (texts, read(tmp_path, split="validation")[0]) == (["0"], ["1"])
    assert "Left out Test/part.csv, data/validation.csv: not the train split." in notices
    with pytest.raises(SetupError, match="has the splits test, train, validation"):
        read(tmp_path)
    code = fill(tmp_path / "code", {"parser.py": "0", "test_parser.py": "1"})
    assert read(code, split="train")[0] == ["0", "1"]


def test_a_data_set_gives_only_its_data(tmp_path):
    files = {
        "data/a.jsonl.gz": gzip.compress(b'{"text": "1"}'),
        "data/b.csv": "Text\n2",
        "data/c.json": '{"text": "3"}',
        "data/d.parquet": LFS_POINTER,
        "data/e.jsonl": "\n",
        "readme_first_impressions.txt": "4",
        ".gitattributes": "*.parquet filter=lfs",
        "LICENSE": "-",
        "README.md": "-",
        "dataset_info.json": "{}",
        "poems.py": "import datasets",
        "state.json": '{\n"_split": null}',
        "cover.png": b"\x89PNG\r\n",
        "blank.txt": "",
    }
    documents, notices = read(fill(tmp_path / "poems", files))
    assert documents == ["1", "2", "3", "4"]
    assert notices == [
        f"Read 4 files of {tmp_path / 'poems'}: data/a.jsonl.gz, data/b.csv, data/c.json, "
        "readme_first_impressions.txt",
        "Left out .gitattributes: hidden.",
        "Left out LICENSE, README.md, dataset_info.json, poems.py: a description of the data.",
        "Left out blank.txt, data/e.jsonl: empty.",
        "Left out cover.png: an image file (PNG).",
        "Left out data/d.parquet: a Git LFS pointer (run `git lfs pull` to fetch the data).",
        'Left out state.json: a JSON object with no "text" or chat.',
    ]
    assert read(tmp_path / "poems" / "README.md") == (["-"], [])


def test_an_earlier_run_is_recognised(tmp_path):
    files = {
        "a.jsonl": json.dumps({"step": 1, "loss": 2.0, "text": "1"}) + "\n",
        "board/events.out.tfevents.1.host": "-",
        "export/config.json": "{}",
        "export/merges.txt": "-",
        "export/model.safetensors": "-",
    }
    fill(tmp_path, files)
    with contextlib.closing(JsonLog(tmp_path / "log.txt", 1)) as log:
        log.initial_validation(5.5)
        log.step(1, STEP)
    shutil.copy(FIXTURES / "trace-v2.jsonl", tmp_path / "trace.jsonl")
    shutil.copytree(next(FIXTURES.rglob("manifest.json")).parent, tmp_path / "run" / "step-1")
    documents, notices = read(tmp_path)
    assert documents == ["1"]
    assert notices[1:] == [
        "Left out board/events.out.tfevents.1.host, log.txt, run/step-1, trace.jsonl: "
        "the output of a run.",
        "Left out export: a model.",
    ]


def test_own_outputs_are_left_out_under_any_name(tmp_path, monkeypatch):
    data = fill(tmp_path / "data", {"a.txt": "1", "val.txt": "-", "out/notes.txt": "-"})
    (data / "linked.txt").symlink_to("out/notes.txt")
    monkeypatch.chdir(data)
    documents, notices = read(data, [Path("val.txt"), Path("out"), Path("absent"), tmp_path, data])
    assert documents == ["1"]
    assert notices[1].startswith("Left out linked.txt, out, val.txt: this run's own output")


def test_the_file_that_the_run_prints_to_is_left_out(tmp_path):
    fill(tmp_path, {"a.txt": "1", "printed.txt": "-"})
    stderr = os.dup(2)
    try:
        with (tmp_path / "printed.txt").open("a") as file:
            os.dup2(file.fileno(), 2)
        assert read(tmp_path)[0] == ["1"]
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def test_linked_folders_are_read_once(tmp_path):
    fill(tmp_path, {"data/m.txt": "2", "data/z/a.txt": "3", "far/a.txt": "1", "beside.txt": "-"})
    links = {"a": "../far", "a/back": "../data", "b": "z", "c": "../far", "up": "..", "x": "absent"}
    for name, target in {**links, "y": "y"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    os.mkfifo(tmp_path / "data" / "pipe")
    documents, notices = read(tmp_path / "data")
    assert documents == ["1", "2", "3"]
    assert notices[1:] == [
        "Left out a/back, up: a link to a folder that holds it.",
        "Left out b, c: a second path to a folder that is read.",
        "Left out pipe: a pipe, a socket or a device.",
        "Left out x: a broken link.",
        "Left out y: unreadable (Too many levels of symbolic links).",
    ]


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # root may read anything
    try:
        yield
    finally:
        os.seteuid(user)


def test_an_unreadable_folder_is_named():
    with tempfile.TemporaryDirectory() as name:  # `tmp_path` is closed to other users
        folder = fill(Path(name), {"a.txt": "1", "locked/b.txt": "-"})
        folder.chmod(0o755)
        (folder / "locked").chmod(0)
        with without_privileges():
            source = Source.find(folder)
            with pytest.raises(SetupError, match=r"Cannot read .*locked: Permission denied"):
                Source.find(folder / "locked")
        assert [record.value for record in source.records()] == ["1"]
        assert source.notices()[1] == "Left out locked: unreadable (Permission denied)."


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is empty"),
        ({"README.md": "-", "a.csv": LFS_POINTER}, "no data file.*README.md.*a.csv.*git lfs pull"),
        ({"a.txt": "1", "b.jsonl": b"\0\0"}, "b.jsonl is binary"),
        ({"a.txt": "1", "b.gz": b"\x1f\x8b"}, "b.gz, which is damaged"),
        ({"a.txt": "1", "b.csv": "body\n2"}, "b.csv has no column"),
    ],
)
def test_a_folder_without_data_or_with_damaged_data_is_refused(tmp_path, files, message):
    with pytest.raises(SetupError, match=message):
        read(fill(tmp_path, files))


def test_notices_are_short_and_escaped(tmp_path):
    fill(tmp_path, {f"\x1b\n{at}.txt": "a" for at in range(200)})
    fill(tmp_path, {f".{at}": "-" for at in range(200)})
    _, (was_read, left_out) = read(tmp_path)
    assert was_read.startswith(f"Read 200 files of {tmp_path}: \\x1b\\n0.txt, ")
    assert was_read.count(".txt") == 6
    assert left_out == "Left out .0, .1, .10, .100, .101, .102, ... (200 in all): hidden."
