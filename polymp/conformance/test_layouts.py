"""A Llama under each feature alone and under every pair of them, against one process.

Its graphs on several ranks compile slowly, and are marked `slow_graph`. A model of two linear
layers goes through a few such layouts in seconds.
"""

import dataclasses
import functools
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

import polymp
from polymp import models, nn, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    arrays,
    assert_close,
    each_engine,
    engines,
    from_every_rank,
    grad,
    has_graph,
    mlp_batch,
    mse,
    own_share,
)

# The sizes divide no further than tensor parallel needs. Stages share the tied head.
CONFIG = models.LlamaConfig(53, 21, 22, 2, 2, head_dim=10, tie_word_embeddings=True, mlp_bias=True)
# With a small epsilon, Adam turns the rounding of a gradient near zero into a full step.
STEPS, RATE, MAX_NORM, EPS = 4, 0.01, 0.5, 1e-3
# By precision, about ten times the largest gaps. FP8's norm is off by up to 4.4e-2, since E5M2
# keeps three bits where bf16 keeps eight, and ten times that would let any norm pass.
LOSS_TOLERANCES = {"fp32": 2e-5, "bf16": 5e-3, "fp16": 8e-4, "fp8": 6e-2}
NORM_TOLERANCES = {"fp32": 2e-5, "bf16": 1.5e-2, "fp16": 3e-3, "fp8": 1e-1}


class Setting(NamedTuple):
    precision: str = "fp32"
    zero: int = 0
    tensor: str = ""
    pp: int = 1
    recompute: bool = False
    accumulate: bool = False

    @property
    def ranks(self):
        return (2 if self.zero else 1) * (2 if self.tensor else 1) * self.pp

    def __str__(self):
        changed = {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}
        return ",".join(f"{name}={value}" for name, value in changed.items()) or "plain"


def every_pair():
    """Few settings on up to 4 ranks, among which any two values occur together."""
    values = ("fp32", "bf16", "fp16"), range(4), ("", "tp", "sp"), (1, 2), *[(False, True)] * 2
    candidates = [
        each for each in map(Setting._make, itertools.product(*values)) if each.ranks <= 4
    ]
    random.Random(0).shuffle(candidates)
    pairs = {each: set(itertools.combinations(enumerate(each), 2)) for each in candidates}
    missing, chosen = set().union(*pairs.values()), []
    assert len(missing) == sum(len(a) * len(b) for a, b in itertools.combinations(values, 2))
    while missing:
        chosen.append(max(candidates, key=lambda each: len(pairs[each] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


ALONE = [
    *(Setting(zero=stage) for stage in (1, 2, 3)),
    Setting(tensor="tp"),
    Setting(tensor="sp"),
    Setting(pp=2),
    Setting(recompute=True),
]


def batch(step, length):
    rows = np.random.default_rng(step).integers(0, CONFIG.vocab_size, (4, length + 1))
    targets = rows[:, 1:].copy()
    targets[0, 2:] = -100
    if step == 1:  # a whole pass without tokens, on one data rank only
        targets[1] = -100
    return {"tokens": rows[:, :-1], "targets": targets}


@functools.cache
def one_process(length, config):
    """Without the trainer or any collective: the framework's gradients, and NumPy's update."""
    polymp.init(seed=0)
    model, update, history = models.Llama(config), ref.adamw(eps=EPS), []
    weights = dict(model.named_parameters())
    states = {name: {} for name in weights}
    for step in range(STEPS + 1):
        loss = models.next_token_loss(model, {k: tensor(v) for k, v in batch(step, length).items()})
        loss.backward()
        gradients = {name: grad(weight).astype(float) for name, weight in weights.items()}
        norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
        history.append((polymp.to_numpy(loss), norm))
        for name, weight in weights.items() if step < STEPS else ():
            clipped = gradients[name] * min(1, MAX_NORM / (norm + 1e-6))
            new = update(name, polymp.to_numpy(weight), clipped, states[name], step + 1, RATE)
            polymp.backend().tensors.copy_(weight, tensor(new))
            polymp.backend().autograd.set_grad(weight, None)
    return np.array(history), arrays(model.state_dict())


def check(setting, engine, length=6, config=CONFIG, **options):
    history, weights = one_process(length, config)
    tp = 2 if setting.tensor else 1
    polymp.init(seed=0, tp=tp, pp=setting.pp, sequence_parallel=setting.tensor == "sp")
    trainer = polymp.Trainer(
        models.Llama(config),
        models.next_token_loss,
        optimizer=polymp.AdamW(RATE, eps=EPS),
        max_grad_norm=MAX_NORM,
        count_fn=models.count_tokens,
        precision=setting.precision,
        zero=setting.zero,
        recompute=setting.recompute,
        micro_batch_size=1 if setting.accumulate else None,
        engine=engine,
        **options,
    )
    tolerance = LOSS_TOLERANCES[setting.precision]
    results = [trainer.step(own_share(batch(step, length))) for step in range(STEPS)]
    for result, expected in zip(results, history, strict=False):
        assert abs(result.loss - expected[0]) < tolerance
        assert_close(result.grad_norm, expected[1], NORM_TOLERANCES[setting.precision])
    assert abs(trainer.evaluate(own_share(batch(STEPS, length))).loss - history[-1, 0]) < tolerance
    if setting.precision == "fp32":
        assert_close(trainer.state_dict(), weights, 5e-6)
    return trainer


def case_of(setting, *more, is_slow=False):
    name = "-".join(map(str, [f"{setting.ranks}ranks", setting, *more]))
    marks = [pytest.mark.slow_graph] * (is_slow and setting.ranks > 1)
    return pytest.param(setting.ranks, setting, *more, id=name, marks=marks)


def on_their_ranks(settings, is_slow=False):
    cases = [case_of(each, is_slow=is_slow) for each in settings]
    return pytest.mark.parametrize(("ranks", "setting"), cases)


def on_their_ranks_and_each_engine(cases, names=""):
    cases = [case_of(*each, name, is_slow=name == "graph") for each in cases for name in engines()]
    return pytest.mark.parametrize(("ranks", "setting", *names.split(), "engine"), cases)


def config_for(setting, engine, config=CONFIG, **changes):
    """A second block doubles a graph's compile time, and only a pipeline learns from it."""
    layers = setting.pp if engine == "graph" else config.num_hidden_layers
    return dataclasses.replace(config, num_hidden_layers=layers, **changes)


@on_their_ranks_and_each_engine(zip(ALONE + every_pair()))
def test_trainer_layout_matches_one_process(setting, engine):
    check(setting, engine, config=config_for(setting, engine))


FAMILY_LAYOUTS = [
    (Setting(tensor="sp"), "qwen3"),
    (Setting("bf16", zero=3, tensor="tp", recompute=True), "qwen3"),
    (Setting(tensor="tp", pp=2), "qwen2"),
    (Setting(zero=2, accumulate=True), "mistral"),
]


@on_their_ranks_and_each_engine(FAMILY_LAYOUTS, "family")
def test_trainer_layout_of_another_family_matches_one_process(setting, family, engine):
    changes = {"model_type": family, "sliding_window": 3, "mlp_bias": False}
    check(setting, engine, config=config_for(setting, engine, **changes))


SMALL = [
    Setting(zero=2, tensor="tp", accumulate=True),
    Setting(zero=1, pp=2, recompute=True, accumulate=True),
    Setting("bf16", zero=3, tensor="tp"),
    Setting("fp16", pp=2, accumulate=True),
    Setting("fp8", tensor="tp", recompute=True),
    Setting("fp8", zero=3, accumulate=True),
]


@each_engine
@on_their_ranks(SMALL)
def test_trainer_layout_of_a_small_model_matches_numpy(setting, engine):
    def build(**layout):
        polymp.init(seed=0, **layout)
        return nn.Sequential(nn.ColumnParallelLinear(5, 8), nn.Tanh(), nn.RowParallelLinear(8, 3))

    batches, update = [mlp_batch(step) for step in range(STEPS)], ref.adamw(eps=EPS)
    start = arrays(build().state_dict())
    history, weights = ref.train_mlp(start, batches, update, [RATE] * STEPS, MAX_NORM)
    trainer = polymp.Trainer(
        build(tp=2 if setting.tensor else 1, pp=setting.pp),
        mse,
        optimizer=polymp.AdamW(RATE, eps=EPS),
        max_grad_norm=MAX_NORM,
        precision=setting.precision,
        fp8=polymp.FP8(window=2, layers=["0", "2"]) if setting.precision == "fp8" else None,
        zero=setting.zero,
        recompute="0" if setting.recompute else False,
        micro_batch_size=3 if setting.accumulate else None,
        engine=engine,
    )
    results = [trainer.step(own_share(batch)) for batch in batches]
    found = [(each.loss, each.grad_norm) for each in results]
    tolerance = {"fp32": 2e-6, "bf16": 7e-3, "fp16": 1e-3, "fp8": 1e-1}[setting.precision]
    assert_close(found, history, tolerance)
    if setting.precision != "fp8":  # its tolerance is more than the weights move
        assert_close(trainer.state_dict(), weights, tolerance)
    if setting.precision != "fp32":  # a finer format, or none, would come closer than this
        assert abs(np.subtract(found, history)).max() > tolerance / 30
    assert trainer.plan()["engine"] == engine


@on_their_ranks([Setting(zero=3, recompute=True)], is_slow=has_graph())
def test_trainer_layout_at_a_realistic_length(setting):
    check(setting, engine=None, length=512)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "setting", [Setting("bf16", zero=3), Setting("fp16", tensor="sp")], ids=str
)
def test_trainer_layout_with_half_precision_kernels(setting):
    if polymp.backend().has_kernels("bf16", polymp.current_mesh().device):
        assert not check(setting, engine=None, emulate=False).plan()["emulated"]
    else:
        with pytest.raises(polymp.SetupError, match="can only emulate"):
            check(setting, engine=None, emulate=False)


FP8 = [
    Setting("fp8", tensor="sp", recompute=True),
    Setting("fp8", zero=3, accumulate=True),
    Setting("fp8", pp=2, accumulate=True),
    Setting("fp8", zero=2, tensor="tp", recompute=True, accumulate=True),
]


@on_their_ranks_and_each_engine(zip(FP8))
def test_scaling_layout_stays_near_one_process(setting, engine):
    # A column layer on one stage, and a row layer on the other. More would compile slowly.
    recipe = polymp.FP8(window=2, layers=["0.mlp.up_proj", "1.self_attn.o_proj"])
    trainer = check(setting, engine, fp8=recipe)
    state = trainer.scaling_state.state_dict()
    assert len(state) == 2 * 4 * 4
    assert {each.item() for key, each in state.items() if key.endswith("count")} == {STEPS}
    scales = from_every_rank([each for key, each in state.items() if key.endswith("/scale")])
    assert (scales == scales[0]).all()
    assert scales.min() > 1


@on_their_ranks([Setting(zero=stage) for stage in (1, 2, 3)])
def test_all_reduce_in_fp8_under_zero(setting):
    trainer = check(setting._replace(precision="fp8"), engine=None, fp8_reduce=True)
    assert "fp8_reduce" in trainer.plan()["support"]


@pytest.mark.slow_graph
@pytest.mark.ranks(2)
def test_trainer_auto_parallel_matches_one_process():
    settings = polymp.AutoParallel(ignore_user_sbp=True, sbp_collector=True)
    assert "auto_parallel" in check(Setting(), None, auto_parallel=settings).plan()["support"]
