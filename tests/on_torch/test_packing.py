"""Packed chats where PyTorch has code of its own: compiled, in joined products, and for a card."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import polymp
from polymp import models
from polymp.data.batches import Batching, PackedChats
from polymp_torch import private_attention

CONFIG = models.LlamaConfig(37, 32, 32, 2, 4, 2, initializer_range=0.3, model_type="qwen2")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        self.arguments.setdefault(operator.overloadpacket.__name__, []).append((args, kwargs))
        return operator(*args, **(kwargs or {}))


def packed_batches(sizes, multiple=1):
    random = np.random.default_rng(0)
    bounds = np.cumsum([0, *random.integers(9, 30, 16)])
    rows = random.integers(0, CONFIG.vocab_size, (bounds[-1], 2))
    rows[::3, 1] = -100
    chats, own = PackedChats(rows, bounds, multiple), polymp.current_mesh()
    batchings = [Batching(size, own.dp_rank, own.dp_size) for size in sizes]
    return [chats.batch(chats.training_order(0, b.size, b.size), b) for b in batchings]


def new_trainer(config=CONFIG, layout=None, **options):
    polymp.init(seed=0, **layout or {})
    options |= {"optimizer": polymp.SGD(0.1), "count_fn": models.count_tokens}
    return polymp.Trainer(models.Llama(config), models.next_token_loss, **options)


@pytest.mark.usefixtures("without_kernels")
def test_new_lengths_need_no_new_compile():
    windows = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
    config = models.LlamaConfig.from_dict(CONFIG.to_dict({}) | windows | {"layer_types": None})
    compiled, eager = (new_trainer(config, compile=each) for each in (True, False))
    assert [block.self_attn.window for block in compiled.model.model.layers] == [None, 12]
    batches, graphs = packed_batches(range(2, 12)), []
    for batch in batches:
        ours, theirs = compiled.step(batch), eager.step(batch)
        assert (ours.loss, ours.grad_norm) == pytest.approx(
            (theirs.loss, theirs.grad_norm), abs=1e-5
        )
        graphs.append(counters["stats"]["unique_graphs"])
    assert len({batch[0]["tokens"].shape for batch in batches}) > 8
    assert len(set(graphs)) == 1
    with torch.profiler.profile() as profile:
        compiled.step(batches[-1])
    assert [event.name for event in profile.events()].count("CompiledFunction") == 2


COMPILED_ON_TWO_RANKS = """
import runpy, sys, numpy as np, polymp
from torch._dynamo.utils import counters
shared = runpy.run_path(sys.argv[1])

def check(layout, tolerance=1e-5, **options):
    curves, graphs = [], set()
    for compile in True, False:
        trainer = shared["new_trainer"](layout=layout, compile=compile, **options)
        curves.append([])
        for batch in shared["packed_batches"]([6, 12, 9, 16], multiple=16):
            curves[-1].append(trainer.step(batch).loss)
            graphs.add(counters["stats"]["unique_graphs"])
        assert bool(trainer.plan()["compiled"]) == compile
    assert len(graphs) == 1
    np.testing.assert_allclose(*curves, rtol=0, atol=tolerance)

check({}, zero=3, recompute=True)
check({"tp": 2, "sequence_parallel": True})
check({"pp": 2}, 2e-2, precision="bf16", emulate=False)
check({}, 0.1, precision="fp8", fp8=polymp.FP8("current", layers="down_proj"), emulate=False)
"""


@pytest.mark.slow
def test_new_lengths_need_no_new_compile_in_any_layout(run, script):
    run("-m", "polymp", "launch", "--nproc", 2, script(COMPILED_ON_TWO_RANKS), __file__)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_half_precision_joins_the_projections_unless_one_has_a_hook(is_hooked):
    (batch,), seen = packed_batches([1]), []
    trainer = new_trainer(precision="bf16", emulate=False)
    if is_hooked:
        trainer.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    with Calls() as calls:
        loss = trainer.evaluate(batch).loss
    products = [args[-1] for name in ("mm", "addmm") for args, _ in calls.arguments[name]]
    assert {weight.dtype for weight in products} == {torch.bfloat16}
    assert (len(products), len(seen)) == (2 * 4 + 1 + is_hooked, is_hooked)
    apart = new_trainer(precision="bf16", emulate=True)
    assert loss == pytest.approx(apart.evaluate(batch).loss, abs=2e-2)
    assert trainer.step(batch).grad_norm == pytest.approx(apart.step(batch).grad_norm, rel=2e-2)


def test_the_head_runs_only_on_the_tokens_that_count():
    trainer, ((batch,),), rows = new_trainer(), packed_batches([4]), []
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    count = trainer.step(batch).count
    assert count <= rows[0] < count + 8 < batch["tokens"].size


def test_a_card_gets_the_bounds_of_every_sequence():
    starts = torch.tensor([[0, 7, 3], [-1, 12, 4]])
    bounds = private_attention._cumulative_lengths(starts, 10)
    assert bounds.dtype == torch.int32
    assert bounds.tolist() == [0, 0, 3, 7, 10, 10, 14, 20, 20]
