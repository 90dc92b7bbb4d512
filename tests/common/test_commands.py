"""`polymp train` and `polymp eval`."""

import importlib
import json
import math
import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import polymp
from polymp import registry


@pytest.mark.slow_on("torch", "oneflow")
def test_train_learns_on_two_ranks_and_logs(run, tmp_path):
    log, board = tmp_path / "log.jsonl", ("--tensorboard", tmp_path / "board")
    flags = "--nproc 2 --precision fp16 --steps 15 --seq-len 16 --schedule cosine --warmup 2"
    done = run("-m", "polymp", "train", *flags.split(), "--log", log, *board)
    first, plan, *rest = map(json.loads, log.read_text().splitlines())
    assert list(first) == ["step", "loss", "lr", "grad_norm", "loss_scale", "skipped", "seconds"]
    assert [each["step"] for each in rest] == list(range(2, 16))
    assert (first["lr"], first["loss_scale"]) == (5e-4, 65536)
    assert rest[-1]["loss"] < first["loss"] - 1
    name = registry.selected().name
    expected = {
        "backend": name,
        "engine": "graph" if name == "oneflow" else "eager",
        "precision": "fp16",
        "emulated": True,
        "dp": 2,
        "tp": 1,
        "pp": 1,
        "zero": 0,
        "transport": "shared",
        "optimizer_bytes": 8 * 459_392,
    }
    assert plan["plan"].items() >= expected.items()
    assert len(done.stdout.splitlines()) == 1
    assert all(word in done.stderr for word in ("sha256", "tokens/s", "left"))
    own_lines = r"(The run is saved in|Saved|Text:|Plan:|Rank 0 holds|\d+/15  loss) .*"
    assert all(re.fullmatch(own_lines, line) for line in done.stderr.splitlines()), done.stderr
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    logged = [(each["step"], pytest.approx(each["loss"])) for each in (first, *rest)]
    assert [(each.step, each.value) for each in board.Scalars("loss")] == logged


@pytest.mark.once
def test_eval_counts_every_token_once_at_any_layout(run):
    command = ("-m", "polymp", "eval", "--model", "tiny", "--json", "--seq-len", 4)
    alone, shared = (
        json.loads(run(*command, "--text", "ünïcode text", "--nproc", ranks).stdout)
        for ranks in (1, 2)
    )
    assert alone["tokens"] == shared["tokens"] == 13
    assert alone["loss"] == pytest.approx(shared["loss"], abs=1e-5)
    assert alone["loss"] == pytest.approx(math.log(256), abs=0.5)


def test_batches_from_the_frameworks_own_data_loader():
    polymp.init(seed=0)
    framework = importlib.import_module(polymp.backend().name)
    data = framework.io if polymp.backend().name == "paddle" else framework.utils.data
    x = np.random.default_rng(0).standard_normal((5, 3))

    class Rows(data.Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return {"x": x[index], "label": index % 2}

    def losses(batches):
        polymp.init(seed=0)
        trainer = polymp.Trainer(
            polymp.nn.Linear(3, 2), lambda m, b: polymp.ops.cross_entropy(m(b["x"]), b["label"])
        )
        return [trainer.step(batch).loss for batch in batches]

    plain = [{"x": x[rows], "label": np.array(rows) % 2} for rows in ([0, 1], [2, 3], [4])]
    assert losses(data.DataLoader(Rows(), batch_size=2)) == losses(plain)
