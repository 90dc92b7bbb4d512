"""Whole compiled runs: the command, a stock transformers model, and what only ranks can show."""

import copy
import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import polymp
from polymp import models

COUNTING = """
import atexit, json, sys
from torch._dynamo.utils import counters
from polymp.cli import main
atexit.register(lambda: print(json.dumps(counters["inductor"])))
sys.argv[0] = "polymp"
main()
"""


@pytest.mark.slow
def test_the_command_compiles_into_inductors_cache_and_reuses_it(run, script, tmp_path):
    def train(flag):
        log, cache = tmp_path / "log.jsonl", str(tmp_path / "cache")
        flags = "--steps", 6, "--batch", 2, "--seq-len", 16, "--log", log, flag
        done = run(script(COUNTING), "train", *flags, TORCHINDUCTOR_CACHE_DIR=cache)
        first, plan, *rest = map(json.loads, log.read_text().splitlines())
        losses = [step["loss"] for step in (first, *rest)]
        return losses, plan["plan"], json.loads(done.stdout.splitlines()[-1]), done.stderr

    eager, plan, counts, shown = train("--no-compile")
    assert (plan["compiled"], counts, "Compiling" in shown) == ([], {}, False)
    # One forward and one backward pass for both blocks, and the loss's two functions.
    for outcome in "fxgraph_cache_miss", "fxgraph_cache_hit":
        losses, plan, counts, shown = train("--compile")
        assert {key: n for key, n in counts.items() if key.startswith("fxgraph")} == {outcome: 4}
        assert plan["compiled"] == ["model.layers.0", "model.layers.1"]
        assert shown.index("Compiling model.layers.0") < shown.index("1/6")
        np.testing.assert_allclose(losses, eager, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_llama_stays_compiled_when_the_length_changes():
    def losses(compile):
        polymp.init(seed=0)
        model = models.Llama(models.LlamaConfig(37, 16, 32, 1, 2))
        trainer = polymp.Trainer(model, models.next_token_loss, compile=compile)
        batches = ({"tokens": IDS[0, :, :n], "targets": IDS[1, :, :n]} for n in (4, 6, 7))
        return [trainer.step(batch).loss for batch in batches]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(eager|cannot be compiled)")
        np.testing.assert_allclose(losses(True), losses(False), rtol=0, atol=1e-5)


def stock_llama():
    config = transformers.LlamaConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def stock_loss(model, ids):
    return model(ids, labels=ids).loss


IDS = torch.tensor(np.random.default_rng(0).integers(0, 37, (6, 2, 8)))


@pytest.mark.usefixtures("without_kernels")
def test_a_stock_transformers_model_follows_its_plain_loop():
    model, plain = stock_llama(), stock_llama()
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-2)
    trainer = polymp.Trainer(model, stock_loss, optimizer=polymp.AdamW(1e-2), compile=True)
    before = counters["stats"]["unique_graphs"]
    for ids in IDS:
        (loss := stock_loss(plain, ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.step(ids).loss == pytest.approx(loss.item(), abs=1e-5)
    assert counters["stats"]["unique_graphs"] - before == 1
    assert trainer.plan()["compiled"] == [f"model.layers.{n}" for n in range(3)]
    assert model.config.use_cache

    asks_for_a_cache = polymp.Trainer(
        copy.deepcopy(model), lambda m, x: m(x, labels=x, use_cache=True).loss, compile=True
    )
    with pytest.raises(polymp.SetupError, match=r"model.layers.0 .* takes a DynamicCache"):
        asks_for_a_cache.step(IDS[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("without_kernels")
def test_transformers_own_checkpointing_still_recomputes(reentrant):
    model = stock_llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    trainer = polymp.Trainer(model, stock_loss, compile=True)
    trainer.step(IDS[0])
    with torch.profiler.profile() as profile:
        trainer.step(IDS[1])
    assert [event.name for event in profile.events()].count("CompiledFunction") == 2 * 3
    assert model.model.layers[0].gradient_checkpointing


@pytest.mark.slow
def test_a_stock_transformers_model_in_fp8_follows_the_eager_run():
    options = {"precision": "fp8", "fp8": polymp.FP8("current", layers="o_proj")}
    trainers = [
        polymp.Trainer(stock_llama(), stock_loss, compile=c, **options) for c in (True, False)
    ]
    for ids in IDS:
        compiled, eager = (trainer.step(ids).loss for trainer in trainers)
        assert compiled == pytest.approx(eager, abs=5e-3)
    compiled, eager = (trainer.scaling_state.state_dict() for trainer in trainers)
    for name in (name for name in eager if name.endswith("history")):
        assert (eager[name][: len(IDS)] > 0).all()
        np.testing.assert_allclose(compiled[name], eager[name], rtol=0.3)


ON_TWO_RANKS = """
import numpy as np, torch, polymp
from polymp import nn, ops

def losses(build, rows, layout, **options):
    polymp.init(seed=0, **layout)
    trainer = polymp.Trainer(build(), loss_fn, optimizer=polymp.SGD(0.1), **options)
    x = np.random.default_rng(rows).standard_normal((rows, 64))
    return [trainer.step(x).loss for _ in range(3)]

def loss_fn(model, x):
    y = model(x)
    kept.append(saved_bytes(y.grad_fn))
    return ops.mse_loss(y, x)

def saved_bytes(node):
    packed = [each.data for each in getattr(node, "_raw_saved_tensors", ())]
    held = [cell.cell_contents for each in packed for cell in getattr(each, "__closure__", ())]
    return sum(each.nbytes for each in held if isinstance(each, torch.Tensor))

def repeated(*layers):
    return lambda: nn.Sequential(*(nn.Sequential(*(make() for make in layers)) for _ in "ab"))

kept, rank = [], polymp.init().rank
"""
# The ranks' batches differ. No cast of a whole weight outlives the forward pass.
ZERO_3 = """
dense = repeated(lambda: nn.Linear(64, 64), nn.Tanh, lambda: nn.Linear(64, 64))
options = {"zero": 3, "precision": "bf16", "emulate": True}
compiled = losses(dense, 2 + rank, {}, compile=True, **options)
assert 0 < max(kept) < 64 * 64 * 2, kept
np.testing.assert_allclose(compiled, losses(dense, 2 + rank, {}, **options), rtol=1e-3)
"""
# Dropout on split activations draws from each tensor rank's own stream, as it does eagerly.
DROPOUT = """
column, row = (lambda: nn.ColumnParallelLinear(64, 8)), (lambda: nn.RowParallelLinear(8, 64))
split = repeated(column, nn.Dropout, row)
compiled = losses(split, 4, {"tp": 2}, compile=True)
np.testing.assert_allclose(compiled, losses(split, 4, {"tp": 2}), rtol=1e-5)
try:
    losses(repeated(column, nn.Dropout, row, nn.Dropout), 4, {"tp": 2}, compile=True)
except polymp.SetupError as error:
    print(error)
"""


@pytest.mark.slow
def test_zero_3_frees_compiled_weights(run, script):
    run("-m", "polymp", "launch", "--nproc", 2, script(ON_TWO_RANKS + ZERO_3))


def test_compiled_tensor_ranks_keep_their_streams(run, script):
    done = run("-m", "polymp", "launch", "--nproc", 2, script(ON_TWO_RANKS + DROPOUT))
    assert done.stdout.count("0 cannot be compiled: it has dropout both") == 2


def test_compiled_fp8_through_the_scaled_matmul_equals_the_eager_one():
    def losses(compile):
        polymp.init(seed=0)
        model = polymp.nn.Sequential(polymp.nn.Linear(16, 32, bias=False), polymp.nn.Tanh())
        options = {"precision": "fp8", "emulate": False, "optimizer": polymp.SGD(0.5)}
        trainer = polymp.Trainer(
            model, lambda m, x: m(x).square().mean(), compile=compile, **options
        )
        return [trainer.step(np.cos(np.arange(256)).reshape(16, 16)).loss for _ in range(3)]

    compiled = losses(True)
    assert compiled[-1] < 0.9 * compiled[0]
    np.testing.assert_allclose(compiled, losses(False), rtol=1e-2)


STOCK_ON_TWO_RANKS = """
import runpy, sys, numpy as np, polymp
shared = runpy.run_path(sys.argv[1])
SPLIT = {"mlp": "sequence", "gate_proj": "column", "up_proj": "column", "down_proj": "row"}

def losses(layout, **options):
    mesh = polymp.init(**layout)
    model = shared["stock_llama"]()
    model = polymp.parallelize(model, SPLIT) if layout else model
    trainer = polymp.Trainer(model, shared["stock_loss"], optimizer=polymp.AdamW(1e-2), **options)
    curve = [trainer.step(ids.chunk(mesh.dp_size)[mesh.dp_rank]).loss for ids in shared["IDS"]]
    assert len(trainer.plan()["compiled"]) == 3 * ("compile" in options)
    return curve

eager = losses({})
sharded = losses({}, compile=True, zero=3, recompute="layers.?")
split = losses({"tp": 2, "sequence_parallel": True}, compile=True)
np.testing.assert_allclose([sharded, split], [eager, eager], rtol=0, atol=1e-5)
"""


@pytest.mark.slow
def test_a_stock_transformers_model_compiles_under_zero_3_and_sequence_parallel(run, script):
    run("-m", "polymp", "launch", "--nproc", 2, script(STOCK_ON_TWO_RANKS), __file__)
