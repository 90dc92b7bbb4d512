"""Low-rank adapters, against the same sums written out."""

import numpy as np
import pytest

import polymp
from polymp import Trainer, models, nn, ops, tensor, to_numpy
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    engines,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)

BATCH = {"x": normal(4, 6, 4), "y": normal(4, 6, 2, seed=1)}
LINEARS = {
    "native": lambda *sizes: native_layer("Linear", *sizes),
    "polymp": nn.Linear,
    "transposed": nn.TransposedLinear,
}
CONFIG = models.LlamaConfig(19, 16, 24, 2, 4, 2)
IDS = np.random.default_rng(0).integers(0, 19, (4, 9))
TOKENS = {"tokens": IDS[:, :-1], "targets": IDS[:, 1:]}


def small(linear=nn.Linear):
    block = nn.Sequential(linear(4, 8), nn.Tanh(), linear(8, 4))
    return nn.Sequential(block, nn.Linear(4, 2))


def losses(model, loss_fn=mse, batch=BATCH, **options):
    trainer = Trainer(model, loss_fn, optimizer=polymp.SGD(0.3), **options)
    return [trainer.step(own_share(batch)).loss for _ in range(3)], trainer


@each_engine
@pytest.mark.parametrize("kind", LINEARS)
def test_trainer_lora_follows_the_sums_written_out_and_merges(kind, engine):
    model, x = small(LINEARS[kind]), tensor(BATCH["x"])
    before = to_numpy(model(x))
    assert_equal(polymp.add_lora(model, rank=2, alpha=6)(x), before)
    up, down, head = model[0][0], model[0][2], model[1]

    def written_out(self, x):
        x = ops.tanh(up._adapted(x) + 3 * ops.linear(ops.linear(x, self.a), self.b))
        return head(down._adapted(x) + 3 * ops.linear(ops.linear(x, self.c), self.d))

    matrices = (to_numpy(each.weight) for x in (up, down) for each in (x.lora_A, x.lora_B))
    expected, _ = losses(
        module(written_out, **dict(zip("abcd", matrices, strict=True))), engine="eager"
    )
    found, trainer = losses(model, engine=engine)
    assert_close(found, expected)
    assert found[-1] < found[0]
    whole = trainer.whole_model()
    adapted = to_numpy(whole(x))
    assert_close(polymp.merge_lora(whole)(x), adapted)
    assert list(whole.state_dict()) == list(small().state_dict())


def test_trainer_lora_keeps_nothing_for_frozen_weights_which_stay_in_bf16(tmp_path):
    polymp.save_weights(models.Llama(CONFIG), path := tmp_path / "w.safetensors", dtype="bf16")

    def build():
        polymp.init(seed=0)
        polymp.load_weights(model := models.Llama(CONFIG), path)
        return polymp.add_lora(model, 2)

    expected, _ = losses(build(), models.next_token_loss, TOKENS, engine="eager")
    with polymp.deferred_weights():
        model = build()
    found, trainer = losses(model, models.next_token_loss, TOKENS, engine="eager")
    assert_close(found, expected)
    sizes = {name: each.size for name, each in arrays(trainer.state_dict()).items()}
    trained = sum(size for name, size in sizes.items() if "lora" in name)
    assert trained == 2 * 2 * (2 * 32 + 2 * 24 + 3 * 40)  # every projection, and not the head
    plan = trainer.plan()
    norms = sum(size for name, size in sizes.items() if "norm" in name)  # they are not deferred
    assert plan["weight_bytes"] == 2 * (sum(sizes.values()) + trained + norms)
    assert plan["gradient_bytes"] <= 4 * trained


def test_trainer_lora_reaches_a_parent_that_reads_the_weight():
    model = module(lambda self, x: ops.linear(x, self.a.weight, self.a.bias), a=nn.Linear(4, 2))
    first, *_, last = losses(polymp.add_lora(model, 2), engine="eager")[0]
    assert last < first


def test_trainer_lora_refuses_what_it_cannot_do():
    model = small()
    for options, message in ({"rank": 0}, "rank is 0"), ({"layers": nn.Tanh}, "no plain linear"):
        with pytest.raises(polymp.SetupError, match=message):
            polymp.add_lora(model, **options)
    assert all(map(polymp.backend().autograd.requires_grad, model.parameters()))
    with pytest.raises(polymp.SetupError, match="no adapter"):
        polymp.merge_lora(model)
    with pytest.raises(polymp.SetupError, match="has an adapter already"):
        polymp.add_lora(polymp.add_lora(model))
    tied = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    with pytest.raises(polymp.SetupError, match="shares its weight"):
        polymp.merge_lora(polymp.add_lora(tied))


LAYOUTS = {
    "ZeRO 3": ({}, {"zero": 3, "recompute": True}),
    "tensor": ({"tp": 2}, {}),
    "sequence": ({"tp": 2, "sequence_parallel": True}, {}),
    "pipeline": ({"pp": 2}, {"micro_batch_size": 2}),
}


def llama_run(mesh, **options):
    polymp.init(seed=0, **mesh)
    model = polymp.add_lora(models.Llama(CONFIG), 2)
    found, trainer = losses(model, models.next_token_loss, TOKENS, **options)
    return found, {k: v for k, v in arrays(trainer.state_dict()).items() if "lora" in k}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "engine", ["eager", *(pytest.param(x, marks=pytest.mark.slow_graph) for x in engines()[1:])]
)
def test_trainer_lora_is_the_same_in_each_layout(layout, engine):
    (mesh, options), expected = LAYOUTS[layout], llama_run({}, engine="eager")
    for found, wanted in zip(llama_run(mesh, engine=engine, **options), expected, strict=True):
        assert_close(found, wanted, 1e-5)


@pytest.mark.slow_graph
def test_trainer_lora_compiled_follows_the_eager_run():
    polymp.init(seed=0)
    model = polymp.add_lora(models.Llama(CONFIG), 2)
    found, trainer = losses(model, models.next_token_loss, TOKENS, compile=True)
    assert trainer.plan()["compiled"]
    assert_close(found, llama_run({}, engine="eager")[0], 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_trainer_lora_runs_in_each_precision(precision):
    options = {"loss_scale": polymp.LossScaler(64.0), "engine": "eager"}
    found, expected = (llama_run({}, precision=each, **options)[0] for each in (precision, "fp32"))
    assert found != expected
    assert_close(found, expected, 2e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sp", [False, True])
def test_parallel_linear_plan_splits_adapters_before_or_after_they_are_added(sp):
    def run(before, after):
        block, head = small()
        model = module(lambda self, x: self.head(self.block(x)), block=block, head=head)
        polymp.add_lora(before(model), 2)
        for number, each in enumerate([block[0].lora_A, block[2].lora_A]):
            polymp.load_weights(each, {"weight": normal(2, each.in_features, seed=number)})
        return losses(after(model), engine="eager")[0]

    def split(model):
        return polymp.parallelize(model, {"0": "column", "2": "row", "block": "sequence"})

    polymp.init(seed=0)
    expected = run(lambda model: model, lambda model: model)
    for order in (split, lambda model: model), (lambda model: model, split):
        polymp.init(seed=0, tp=2, sequence_parallel=sp)
        assert_close(run(*order), expected)


def test_trainer_runs_a_llama_with_a_projection_of_the_users_own():
    expected, _ = losses(models.Llama(CONFIG), models.next_token_loss, TOKENS, engine="eager")
    polymp.init(seed=0)
    model = models.Llama(CONFIG)
    for parent, name in (
        (model.model.layers[0].self_attn, "k_proj"),
        (model.model.layers[1].mlp, "up_proj"),
    ):
        setattr(parent, name, module(lambda self, x: self.own(x), own=getattr(parent, name)))
    assert_close(losses(model, models.next_token_loss, TOKENS, engine="eager")[0], expected)
