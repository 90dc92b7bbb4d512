"""`polymp train` on every backend and layout, against one plain PyTorch process."""

import itertools
import json
from pathlib import Path

import pytest

BACKENDS = ["torch", "paddle", "oneflow"]
RUN = "--steps 20 --seq-len 32"
SAVE_START = """
import sys, pathlib, polymp.models, torch
from polymp.data.batches import Batching, for_training
from polymp.data.corpus import Corpus
from polymp.data.tokenizer import Tokenizer
windows = for_training(Corpus.read(pathlib.Path(sys.argv[1]), Tokenizer(), 256), 32)
orders = [windows.training_order(0, seen, 12) for seen in range(0, 240, 12)]
arrays = [windows.batch(order, Batching(12)).values() for order in orders]
batches = [[*map(torch.tensor, each)] for each in arrays]
torch.save((polymp.models.load_llama("tiny").state_dict(), batches), sys.argv[2] + "/start.pt")
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def expected(run_on, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    run_on("torch", "-c", SAVE_START, text, folder)
    return json.loads(run_on("torch", Path(__file__).with_name("plain_pytorch.py"), folder).stdout)


@pytest.mark.slow
def test_same_dropout_gives_the_same_losses_on_every_backend_and_layout(run_on, tmp_path):
    script = Path(__file__).with_name("same_dropout.py")
    for backend, ranks in itertools.product(BACKENDS, [1, 2]):
        run_on(backend, "-m", "polymp", "launch", "--nproc", ranks, script, tmp_path)
    runs = {path.stem: json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))}
    assert len(runs) == 6
    for run, by_model in runs.items():
        for model, by_layout in by_model.items():
            expected = runs["torch-1"][model]["one rank"]
            for layout, losses in by_layout.items():
                pairs = zip(losses, expected[10 * (layout == "resumed") :], strict=True)
                difference = max(abs(a - b) for a, b in pairs)
                print(f"{run}, {model}, {layout}: {difference:.1e}")
                assert difference > 1e-4 if layout == "other masks" else difference < 5e-6


def largest_difference(steps, expected, key="loss"):
    difference = max(abs(a[key] - b[key]) for a, b in zip(steps, expected, strict=True))
    print(f"largest difference in {key}: {difference:.1e}")
    return difference


# The conformance suite has every layout on every backend. These show that the flags reach them.
@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        *((backend, "--nproc 1") for backend in BACKENDS),
        slow("oneflow", "--tp 2 --sp"),
        slow("paddle", "--nproc 3 --micro-batch 2"),
        slow("torch", "--nproc 4 --pp 2 --zero 2 --recompute --micro-batch 3"),
    ],
)
def test_fp32_matches_plain_pytorch(train, expected, backend, layout):
    steps, _ = train(backend, f"{RUN} {layout}")
    assert largest_difference(steps, expected) < 5e-5
    assert largest_difference(steps, expected, "grad_norm") < 2e-4


@pytest.mark.parametrize(
    ("backend", "layout", "precision"),
    [*((backend, "--nproc 2", "bf16") for backend in BACKENDS), slow("paddle", "--tp 2", "fp16")],
)
@pytest.mark.slow_on("oneflow")
def test_half_precision_stays_near_fp32(train, expected, backend, layout, precision):
    steps, plan = train(backend, f"{RUN} {layout} --precision {precision}")
    assert plan["precision"] == precision
    assert not any(step["skipped"] for step in steps)
    assert 1e-5 < largest_difference(steps, expected) < {"bf16": 2e-2, "fp16": 3e-3}[precision]


@pytest.mark.slow
def test_fp8_trains_as_well_as_bf16(train, backend):
    # The core packs the gradients, and the conformance suite checks their sums on every backend.
    packs = backend == "torch"

    def final_loss(flags):
        steps, plan = train(backend, f"--steps 150 --seq-len 32 --nproc {1 + packs} {flags}")
        assert plan["fp8_layers"] == (14 if "fp8" in flags else 0)
        assert not any(step["skipped"] for step in steps)
        return sum(step["loss"] for step in steps[-20:]) / 20

    expected = final_loss("--precision bf16")
    for flags in ["--precision fp8", *["--precision fp8 --fp8-reduce"] * packs]:
        ratio = final_loss(flags) / expected
        print(f"{flags}: {ratio - 1:+.2%} of bf16's {expected:.4f}")
        assert 0 < abs(ratio - 1) < 0.025
