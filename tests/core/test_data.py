"""Texts, JSON Lines, folders and token files, as people have them."""

import json
import tracemalloc

import numpy as np
import pytest
import tokenizers

from polymp import SetupError
from polymp.data import corpus
from polymp.data.batches import Batching, Windows
from polymp.data.corpus import Corpus
from polymp.data.text import default_text
from polymp.data.tokenizer import Tokenizer

BYTES = Tokenizer()


def read(path):
    return bytes(Corpus.read(path, BYTES, 256).tokens.tolist()).decode()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    for name, content, expected in (
        ("un été.txt", "é\nb\n", "é\nb\n"),
        ("un été.JSONL", '{"text": "é\u2028", "id": 1}\n\n"b"\n{"text": ""}', "é\u2028\n\nb"),
    ):
        (tmp_path / name).write_bytes(content.replace("\n", line_end).encode(encoding))
        assert read(tmp_path / name) == expected


def test_a_folder_is_read_in_order_without_its_litter(tmp_path):
    files = {
        "b.txt": "3",
        "a/2.md": "2",
        "a/1.jsonl": '"1"',
        "c": "",
        ".git/x": "-",
        "Thumbs.db": "-",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert read(tmp_path) == "1\n\n2\n\n3"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café!".encode("latin-1"), "is not utf-8 text, at b'caf"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.txt", b"", "is empty"),
        ("a.jsonl", b'"a"\n{"body": "b"}', r"line 2, has no string .* \['body'\]"),
        ("a.jsonl", b'{"text": "a', "line 1, is not valid JSON"),
        ("a.jsonl", b'"\\ud800"', "line 1, is not valid JSON text"),
        ("a.jsonl", b"[" * 10**5, "line 1, is not valid JSON"),
        ("a.npy", b"", "as a .npy array"),
        ("a.npy", np.array([1.0]), "holds float64"),
        ("a.npy", np.array([None]), "as a .npy array"),
        ("a.npy", np.array([1, -1]), "token id -1"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(SetupError, match=f"{name}.*{message}"):
        read(path)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i8"])
def test_token_files_of_any_integer_type(tmp_path, dtype):
    np.save(tmp_path / "ids.npy", np.array([[97, 98], [99, 100]], dtype))
    assert read(tmp_path / "ids.npy") == "abcd"


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_tokenizing_in_blocks_changes_no_token(tmp_path, monkeypatch, kind):
    text, tokenizer = default_text()[:30_000], tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = getattr(tokenizers.pre_tokenizers, kind)()
    tokenizer.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=900))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    saved = Tokenizer(tmp_path)
    monkeypatch.setattr(corpus, "_BLOCK", 700)
    assert np.array_equal(Corpus.read(text, saved, 900).tokens, saved.encode(text))


def training_batch(windows, seed, seen, size, *share):
    return windows.batch(windows.training_order(seed, seen, size), Batching(size, *share))


def test_a_large_corpus_is_not_held_in_memory(tmp_path):
    path = tmp_path / "large.jsonl"
    path.write_text((json.dumps({"text": "some words " * 1000}) + "\n") * 4000)
    tracemalloc.start()
    try:
        tokens = Corpus.read(path, BYTES, 256).tokens
        training_batch(Windows(tokens, 4), 0, 0, 8)
        next(Windows(tokens, 4).evaluation_batches(Batching(2)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(tokens) / 10


@pytest.mark.parametrize("count", [1, 2, 10, 64, 65])
def test_each_epoch_visits_every_window_once(count):
    epoch = training_batch(Windows(np.arange(4 * count + 1), 4), 0, count, count)
    assert sorted(epoch["tokens"].flat) == list(range(4 * count))
    assert np.array_equal(epoch["targets"], epoch["tokens"] + 1)


def test_data_order_depends_on_the_seed_and_the_step_alone():
    def starts(seed, seen, *share):
        return training_batch(Windows(np.arange(41), 4), seed, seen, 10, *share)["tokens"][:, 0]

    assert np.array_equal(np.hstack([starts(0, 5, rank, 3) for rank in range(3)]), starts(0, 5))
    assert len({tuple(starts(seed, seen)) for seed in (0, 1) for seen in (0, 10)}) == 4
