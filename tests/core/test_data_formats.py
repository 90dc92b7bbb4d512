"""Each data format gives the same documents, or a message with the true cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from polymp import SetupError
from polymp.data import csv_files, json_files, streams
from polymp.data.corpus import Corpus
from polymp.data.sources import Source
from polymp.data.tokenizer import Tokenizer

TEXTS = ["Un été, à Paris", 'He said "no"; then\n\nleft.', " spaced\t|", "text", "007"]
EXPECTED = "\n\n".join(TEXTS)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def table(rows, separator=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), file)
    return file.getvalue()


def zipped(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(member, "words")
    return file.getvalue()


def tarred():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


def arrow_stream():
    rows = pa.table({"text": TEXTS})
    with pa.ipc.new_stream(file := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows)
    return file.getvalue()


def text_of(path):
    return bytes(Corpus.read(path, Tokenizer(), 256).tokens).decode()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def piped():
    reading, writing = os.pipe()

    def pipe(content):
        os.write(writing, content)
        os.close(writing)
        return Path(f"/dev/fd/{reading}")

    yield pipe
    os.close(reading)


FORMS = {
    "lines.jsonl": json_lines,
    "lines.json": json_lines,
    "array.json": json.dumps,
    "array.jsonl": json.dumps,
    "indented.JSON": lambda rows: "\n" + json.dumps(rows, indent=2, ensure_ascii=False),
    "commas.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "tabs.csv": lambda rows: table(rows, "\t"),
    "tabs.tsv": lambda rows: table(rows, "\t"),
    "empty rows.csv": lambda rows: "\n,\n" + table(rows) + ",\n\n  \n",
    "joined.csv": lambda rows: table(rows[:2]) + table(rows[2:]),
    "plain.txt": lambda rows: EXPECTED,
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("field", ["text", "Text", "TEXT"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(saved, name, field):
    content = FORMS[name]([{"id": at, field: text} for at, text in enumerate(TEXTS)])
    for suffix, pack in PACKERS.items():
        for encoding, line_end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
            data = pack(content.replace("\n", line_end).encode(encoding))
            assert text_of(saved(name + suffix, data)) == EXPECTED, (suffix, encoding)


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gzip", "part-0"])
def test_parquet_gives_the_same_documents(saved, name):
    columns = {
        "Text": pa.array([*TEXTS, None]).dictionary_encode(),
        "seen": pa.array(range(6), pa.timestamp("ns")),
        "image": [{"bytes": b"\0"}] * 6,
    }
    assert text_of(saved(name, parquet(pa.table(columns)))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'text\none, two\n \n"th""ree"\ntext\n', 'one, two\n\nth"ree\n\ntext'),
        ("a.csv", 'id, text\n1, "a, b"\n', "a, b"),
        ("a.csv", "text\n" + "long" * 10**5, "long" * 10**5),
        ("a.json", '{\n "text": "one"\n}', "one"),
        ("a.json", '["one", "two"]', "one\n\ntwo"),
        ("a.jsonl", '{"Text": "no", "text": "yes"}', "yes"),
        ("train.gz", gzip.compress(b'{"text": "one"}\n'), "one"),
        ("train.gz", gzip.compress(b"one ") + gzip.compress(b"two"), "one two"),
        ("unpacked.jsonl.gz", '"one"', "one"),
        ("a.bin", "é" * 5000, "é" * 5000),
        *(("a.pdf", text, text) for text in ("BMW", "GIF89a — a format", "PAR1 a", "%PDF-1.4 is")),
    ],
    ids=lambda value: ascii(value)[:14],
)
def test_unusual_files_are_read(saved, name, content, expected):
    limit = csv.field_size_limit()
    assert text_of(saved(name, content)) == expected
    assert csv.field_size_limit() == limit


def test_chats_come_through_with_their_places(saved):
    pairs = [{"Prompt": "a\nb", "completion": "c"}, {"Prompt": "d", "completion": "e"}]
    for name, content, place in (
        ("a.jsonl", "\n" + json_lines(pairs), "line 3"),
        ("a.json", json.dumps(pairs), "item 2"),
        ("a.csv", table(pairs), "line 4"),
        ("a.parquet", parquet(pairs), "row 2"),
    ):
        path = saved(name, content)
        first, second = Source.find(path).records()
        assert [first.value, second.value] == pairs
        assert second.where == f"{path}, {place}"
        assert (second.field("prompt"), second.field("text")) == ("d", None)
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": "[]"}
    assert [each.value for each in Source.find(saved("b.parquet", parquet([chat]))).records()] == [
        chat
    ]


PACKED = json_lines({"text": str(number)} for number in range(1000)).encode()
IDS = np.arange(300, 900, dtype="uint16").tobytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF-1.4\n1 0 obj\n<< >>\nendobj\n", "is a PDF. Extract its text"),
        ("a.txt", b"%PDF-1.7\r%\xe2\xe3\xcf\xd3", "is a PDF"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0", "is an image"),
        ("a.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF", "is an image"),
        ("a.bin", IDS, "is raw binary data.*numpy.fromfile"),
        ("a.bin", b"\xe9\x81\x07\x99", "is raw binary data"),
        ("a.dat", IDS, "is binary data or UTF-16"),
        ("a.zip", zipped("a.txt"), "of type ZIP. Unpack it"),
        ("a.docx", zipped("word/document.xml"), "is an office document"),
        ("a.pt", zipped("a/data.pkl"), "is a file of torch.save"),
        ("a.tar.gz", tarred(), "of type TAR. Unpack it"),
        ("a.jsonl.zst", pa.compress(PACKED, "zstd", asbytes=True), "of type ZST. Unpack it"),
        ("a.arrow", arrow_stream(), "is an Arrow file"),
        ("a.pkl", pickle.dumps(TEXTS), "is a pickle"),
        *((name, LFS_POINTER, "git lfs pull") for name in ("a.txt", "a.jsonl.gz", "a.parquet")),
        ("a.jsonl.gz", gzip.compress(PACKED)[:-30], "damaged or cut short"),
        ("a.jsonl.gz", gzip.compress(PACKED)[:-8] + bytes(8), "damaged or cut short: CRC"),
        ("a.jsonl.xz", lzma.compress(PACKED)[:40] + bytes(99), "damaged or cut short"),
        ("a.parquet", parquet([{"text": "a"}])[:-9], "as Parquet: .* cut short"),
        ("a.parquet", "<!DOCTYPE html>", "is not Parquet: it begins with b'<!DOCTYPE"),
        ("a.parquet", parquet([{"body": "a"}]), r"has no column .* \['body'\]"),
        ("a.parquet", parquet([{"text": None, "id": 1}]), "row 1, has no string .* null"),
        ("a.json", '\n[\n"a",\n"b" "c"]', "line 4, is not valid JSON: .* column 5"),
        ("a.json", '["a", 3]', "item 2, has no string .* It is 3"),
        ("a.json", '{"data": [{"text": "a"}]}', "Make the list under 'data' the whole file"),
        ("a.json", '{"Text": "a", "TEXT": "b"}', "Rename all but one"),
        ("a.jsonl", '["a"]\n["b"]', "line 2, .* one object or string on each line"),
        ("a.csv", "Export of May\n\nid;text\n1;a", "line 1, is not a header .* line 3"),
        ("a.csv", "id;body\n1;a", r"has no column .* \['id', 'body'\]"),
        ("a.csv", "text,text\na,b", "several columns named 'text'"),
        ("a.csv", "id,text\n1,a\n2,b, c", "line 3, has 3 cells, but the header has 2"),
        ("a.csv", "text,id\na,1\nTotal", "line 3, has 1 cell, but the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2, is not valid CSV"),
        ("a.csv", 'text\n"a" b', "line 2, is not valid CSV: line end expected"),
        ("a.csv", "text\n" + "a" * 5000 + "\0", "line 2, holds a NUL byte"),
        ("a.csv", "id,text\n1,\n", '"text" is empty in all'),
        ("a.csv", "id,text\n", "has no text and no records"),
        ("a.csv", "text\ncafé!".encode("cp1252"), "is not utf-8 text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_true_cause(saved, name, content, message):
    with pytest.raises(SetupError, match=f"{name}.*{message}"):
        text_of(saved(name, content))


def test_parquet_names_its_extra(saved, monkeypatch):
    path = saved("a.parquet", parquet([{"text": "a"}]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SetupError, match=r"a.parquet is a Parquet file.*\[parquet\]"):
        text_of(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_read_whole(piped, pack):
    assert text_of(piped(pack(EXPECTED.encode()))) == EXPECTED


def test_parquet_is_refused_from_a_pipe(piped):
    with pytest.raises(SetupError, match="cannot be read from a pipe"):
        text_of(piped(parquet([{"text": "a"}])))


def test_json_is_read_as_records_under_any_name(saved):
    assert text_of(saved("a.txt", '{"text": "a"}')) == "a"


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("a.jsonl", '"', "a", "line 1, is past the limit of 1,000"),
        ("a.jsonl", '"a"\n"', "a", "line 2, is past the limit of 1,000"),
        ("a.json", "[", '"a",\n', "past the limit of 2,000 characters. Convert it to JSON Lines"),
        ("a.csv", "text\n", "a", "line 2, is past the limit of 1,000"),
        ("a.csv", 'text\n"', "a\n", "line 2, .* a cell is past the limit of 1,000"),
    ],
)
def test_input_past_a_limit_is_refused_early(saved, monkeypatch, name, start, repeated, message):
    for module in (csv_files, json_files, streams):
        monkeypatch.setattr(module, "RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "WHOLE_CHARACTERS", 2000)
    # Reading to the end would meet a byte that is not UTF-8, and give another message.
    with pytest.raises(SetupError, match=message):
        text_of(saved(name, (start + repeated * 2**21).encode() + b"\xff"))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_a_large_file_is_streamed(saved, name):
    random = np.random.default_rng(0)
    rows = [{"text": random.bytes(2000).hex()} for _ in range(8000)]
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path := saved(name, ""), write_batch_size=64)
    else:
        content = (table if name == "a.csv" else json_lines)(rows).encode()
        path = saved(name, gzip.compress(content, 0) if name.endswith(".gz") else content)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held_by_arrow = [pa.total_allocated_bytes() - before for _ in Source.find(path).records()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(held_by_arrow) == len(rows)
    assert peak + max(held_by_arrow) < path.stat().st_size / 4
