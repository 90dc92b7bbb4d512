"""FP8: the formats, the scaling state and the linears."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import polymp
from polymp import FP8, Trainer, models, nn, ops, tensor, to_numpy
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    Spy,
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    each_engine_with_a_slow_graph,
    grad,
    has_graph,
    mlp,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
)
from polymp.errors import UnsupportedError
from polymp.interfaces.fp8 import E4M3, E5M2

FORMATS = {"e4m3": E4M3, "e5m2": E5M2}
ROLES = {"input": "e4m3", "weight": "e4m3", "weight_grad": "e4m3", "output_grad": "e5m2"}
RECIPES = [{}, {"margin": 2}, {"power_of_two": False}, {"scaling": "current"}]


def modes():
    """The values of `emulate` that the backend can run."""
    has_kernels = polymp.backend().has_kernels("fp8", polymp.current_mesh().device)
    return [True, False] if has_kernels else [True]


def assert_rounds(values, format):
    for emulate in modes():
        kernels = polymp.backend().fp8_kernels(polymp.current_mesh().device, emulate)
        one = ops.ones([1])
        rounded = kernels.decode(kernels.encode(tensor(values), one, FORMATS[format]), one)
        assert_equal(rounded, ref.fp8_rounded(values, format))


def registered(model, recipe=None, group=None, **options):
    wrapped = polymp.PrecisionWrapper(model, "fp8", fp8=recipe, **options)
    state = polymp.ScalingState(group=group)
    state.register(wrapped)
    return wrapped, state


def fp8_names(model, recipe=None, **options):
    return list(
        dict.fromkeys(
            key.partition("/")[0] for key in registered(model, recipe, **options)[1].state_dict()
        )
    )


@pytest.mark.parametrize("format", FORMATS)
def test_scaling_rounds_every_finite_bf16_value(format):
    values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    values = values[np.isfinite(values)]
    assert_rounds(values, format)
    for towards in (0, np.inf):  # the ties are among them, so these are their neighbours
        assert_rounds(np.nextafter(values, np.float32(towards)), format)


@pytest.mark.parametrize("format", FORMATS)
def test_scaling_rounds_any_float32(format):
    anywhere = strategies.floats(width=32, allow_nan=False, allow_infinity=False)
    in_range = strategies.floats(-(2.0**16), 2.0**16, width=32)

    @settings(max_examples=50, derandomize=True, database=None, deadline=None)
    @given(strategies.lists(anywhere | in_range, min_size=8))
    def check(values):
        assert_rounds(np.float32(values), format)

    check()


@pytest.mark.parametrize(("power_of_two", "expected"), [(True, 128), (False, 224)])
def test_scaling_of_an_amax_of_two(power_of_two, expected):
    layer = nn.Linear(2, 2)
    wrapped, state = registered(layer, FP8(power_of_two=power_of_two))
    wrapped(tensor([[1.0, -2.0]]))
    state.update()
    assert_equal(layer.fp8_records["input"].scale, [expected])
    assert_equal(layer.fp8_records["input"].inverse_scale, np.float32([1]) / expected)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_scaling_follows_the_reference_exactly(recipe):
    model = nn.ModuleList(nn.Linear(1, 1) for _ in range(12))
    _, state = registered(model, FP8(window=3, layers=nn.Linear, **recipe))
    records = [layer.fp8_records[role] for layer in model for role in ROLES]
    references = [ref.Fp8Record(ROLES[role], window=3, **recipe) for _ in model for role in ROLES]
    random = np.random.default_rng(0)
    edges = np.float32([0, np.inf, np.nan, 1.75, np.nextafter(np.float32(1.75), np.float32(2))])
    for _ in range(8):
        for record, reference in zip(records, references, strict=True):
            for _ in range(random.integers(3)):
                anywhere = np.float32(2 ** random.uniform(-60, 60))
                reference.seen.append(random.choice(edges) if random.random() < 0.3 else anywhere)
                record.observe(tensor([reference.seen[-1]]))
            reference.update()
        state.update()
        assert_equal([to_numpy(each.scale)[0] for each in records], [r.scale for r in references])
    for record, reference in zip(records, references, strict=True):
        assert_equal(record.count, [len(reference.history)])
        assert_equal(record.history, [*reference.history, 0, 0, 0][:3])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("native", [False, True])
def test_scaling_linear_casts_all_four_tensors(recipe, native):
    layout = np.transpose if native and polymp.backend().modules.linear_is_transposed else np.array
    for emulate in modes():
        layer = native_layer("Linear", 24, 10) if native else nn.Linear(24, 10)
        wrapped, state = registered(layer, FP8(window=2, **recipe), emulate=emulate)
        records = {role: ref.Fp8Record(ROLES[role], window=2, **recipe) for role in ROLES}
        weight, bias = layout(to_numpy(layer.weight)), ref.rounded(to_numpy(layer.bias), "bf16")
        for size in (1, 0.01, 0.001, 50):  # the last saturates under delayed scaling
            x, g = (ref.rounded(normal(2, 9, width) * size, "bf16") for width in (24, 10))
            given = nn.Parameter(x)
            y = wrapped(given)
            ops.sum(y * tensor(g)).backward()
            x8, w8 = records["input"].cast(x), records["weight"].cast(weight)
            g8 = records["output_grad"].cast(g)
            outer = records["weight_grad"].cast(np.einsum("abo,abi->oi", g8, x8))
            for actual, expected in (
                (to_numpy(y), ref.rounded(x8 @ w8.T + bias, "bf16")),
                (grad(given), ref.rounded(g8 @ w8, "bf16")),
                (layout(grad(layer.weight)), outer),
            ):  # the order and the width of a sum can tip a tie
                assert np.isclose(actual, expected, 2e-6 if emulate else 1e-2, 0).mean() > 0.95
            polymp.backend().autograd.set_grad(layer.weight, None)
            state.update()
            for record in records.values():
                record.update()
        assert wrapped.emulated == emulate


@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("where", ["input", "output_grad"])
def test_scaling_never_hides_an_overflow(poison, where):
    for emulate in modes():
        layer = nn.Linear(4, 4, bias=False)
        wrapped, state = registered(layer, FP8(window=1), emulate=emulate)
        for value in (1.0, poison):
            values = {role: normal(3, 4) for role in ("input", "output_grad")}
            values[where][1, 2] = value
            scale, scaler = to_numpy(layer.fp8_records[where].scale), polymp.LossScaler(2)
            ops.sum(wrapped(tensor(values["input"])) * tensor(values["output_grad"])).backward()
            state.update()
            assert scaler.unscale(layer.parameters()) == (value == 1)
        assert_equal(layer.fp8_records[where].scale, scale)
        assert_equal(layer.fp8_records[where].count, [1])


def test_scaling_of_zeros_keeps_the_scale():
    layer = nn.Linear(2, 2, bias=False)
    wrapped, state = registered(layer, FP8(window=1))
    for value in (2.0, 0.0, 0.0):
        y = wrapped(ops.full([1, 2], value))
        state.update()
    assert_equal(y, [[0, 0]])
    assert_equal(layer.fp8_records["input"].scale, [128])


@pytest.mark.ranks(1, 3)
def test_scaling_update_is_one_all_reduce_a_role():
    mesh, model = polymp.current_mesh(), nn.Sequential(*(nn.Linear(2, 2) for _ in range(6)))
    group = Spy(mesh.world_group)
    wrapped, state = registered(model, group=group)
    wrapped(tensor([[1.0, 2.0 ** (mesh.rank + 1)]]))
    state.update()
    assert group.calls == [("all_reduce", (5, 1))] * 4
    assert_equal(model[0].fp8_records["input"].scale, [256 / 2**mesh.world_size])


def test_scaling_moves_only_after_a_training_forward():
    wrapped, state = registered(mlp())
    before, x = state.state_dict(), tensor(normal(2, 5))
    with polymp.backend().autograd.no_grad():
        wrapped(x)
    wrapped.eval()(x)
    state.update()
    wrapped.train()(x)
    state.update(skipped=True)
    state.update()
    assert_equal(state.state_dict(), before)
    wrapped(x)
    state.update()
    state.update()
    assert_equal(state.state_dict()["0/input/count"], [1])


def test_scaling_records_are_locked_views():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    _, state = registered(model)
    record, saved = model[1].fp8_records["weight"], state.state_dict()
    state.load_state_dict(saved | {"1/weight/scale": np.float32([32])})
    assert_equal(record.scale, [32])
    state.verify()
    with pytest.raises(polymp.SetupError, match="scale is locked"):
        record.scale = ops.ones([1])
    vars(record)["scale"] = polymp.backend().tensors.clone(record.scale)
    with pytest.raises(polymp.PolympError, match=r"1\.scale \(weight\)"):
        state.verify()
    del saved["0/input/count"]
    with pytest.raises(polymp.SetupError, match="missing: 0/input/count"):
        state.load_state_dict(saved)
    assert_equal(state.state_dict()["1/weight/scale"], [32])


def test_scaling_state_follows_its_model_to_another_device():
    model, device = mlp(), polymp.current_mesh().device
    wrapped, state = registered(model)
    wrapped(tensor(normal(2, 5)))
    state.update()
    before = state.state_dict()
    for target in ("cpu", device):
        polymp.backend().modules.move_(model, target)
        state.verify()
        assert polymp.backend().tensors.device(model[0].fp8_records["input"].scale) == target
    assert_equal(state.state_dict(), before)


def test_scaling_models_share_a_state_only_on_purpose():
    first, second, third = mlp(), mlp(), mlp()
    shared = polymp.ScalingState()
    for model in (first, second, first):
        shared.register(model)
    _, own = registered(third)
    twin = copy.deepcopy(first)
    for model, value in (first, 1.0), (second, 2.0), (third, 4.0), (twin, 8.0):
        polymp.PrecisionWrapper(model, "fp8")(ops.full([1, 5], value))
    shared.update()
    shared.verify()
    scales = [to_numpy(each[0].fp8_records["input"].scale) for each in (first, second, third, twin)]
    assert_equal(scales, [[256], [128], [1], [1]])
    assert_equal(shared.state_dict()["1:0/input/scale"], [128])
    with pytest.raises(polymp.SetupError, match="another ScalingState"):
        own.register(first)
    with pytest.raises(polymp.SetupError, match="another recipe"):
        polymp.PrecisionWrapper(first, "fp8", fp8=FP8(margin=1))


def test_scaling_refuses_mixed_windows_and_formats():
    _, state = registered(mlp())
    with pytest.raises(polymp.SetupError, match="one window, but 0 has 16 and 1:0 has 4"):
        state.register(polymp.PrecisionWrapper(mlp(), "fp8", fp8=FP8(window=4)))
    other = polymp.PrecisionWrapper(mlp(), "fp8")
    other.module[0].fp8_records["weight"].format = E5M2
    with pytest.raises(polymp.SetupError, match=r"weight records .* one format"):
        state.register(other)
    state.verify()


def test_scaling_filter_leaves_the_head_out():
    def three():
        return nn.Sequential(
            nn.Linear(2, 2), nn.Sequential(native_layer("Linear", 2, 2)), nn.Linear(2, 2)
        )

    assert fp8_names(three()) == ["0", "1.0"]
    assert fp8_names(three(), keep_fp32="1") == ["0"]
    assert fp8_names(three(), FP8(layers=["1", "2"])) == ["1.0", "2"]
    assert fp8_names(three(), FP8(layers=lambda name, _: name == "2")) == ["2"]
    assert fp8_names(module(print, head=nn.Linear(2, 2), body=nn.Linear(2, 2))) == ["body"]
    assert len(fp8_names(models.Llama(models.LlamaConfig(11, 8, 8, 1, 2)))) == 7
    for build, message in (
        (lambda: fp8_names(nn.Sequential(nn.Embedding(2, 2))), "No layer would run in FP8"),
        (lambda: FP8("delay"), "Did you mean 'delayed'"),
        (lambda: polymp.PrecisionWrapper(three(), "bf16", fp8=FP8()), 'precision "fp8"'),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            build()


def train(engine, steps=4, between=lambda trainer: None, **options):
    polymp.init(seed=0)
    recipe = FP8(window=2, layers=nn.Linear)
    trainer = Trainer(mlp(), mse, precision="fp8", fp8=recipe, engine=engine, **options)
    for step in range(steps):
        trainer.step({key: rows * 3**step for key, rows in mlp_batch(step).items()})
        between(trainer)
    return trainer.scaling_state.state_dict(), arrays(trainer.state_dict())


@each_engine_with_a_slow_graph
def test_scaling_is_the_same_with_recompute_evaluation_or_a_skipped_step(engine):
    def disturb(trainer):
        trainer.evaluate({key: rows * 1e4 for key, rows in mlp_batch(9).items()})
        assert trainer.step(mlp_batch(9) | {"y": np.full((12, 3), np.inf, np.float32)}).skipped

    plain = train(engine, micro_batch_size=6)
    assert_equal(plain[0]["2/output_grad/count"], [4])
    for options in {"recompute": ["0", "2"]}, {"between": disturb}:
        for actual, expected in zip(
            train(engine, micro_batch_size=6, **options), plain, strict=True
        ):
            assert_equal(actual, expected)


@each_engine
def test_scaling_trainer_equals_a_hand_written_loop(engine):
    scales, weights = train(engine, optimizer=polymp.SGD(0.01))
    polymp.init(seed=0)
    model = mlp()
    wrapped, state = registered(model, FP8(window=2, layers=nn.Linear))
    for step in range(4):
        mse(
            wrapped, {key: tensor(rows * 3**step) for key, rows in mlp_batch(step).items()}
        ).backward()
        for weight in model.parameters():
            polymp.backend().tensors.add_(weight, tensor(-0.01 * grad(weight)))
            polymp.backend().autograd.set_grad(weight, None)
        state.update()
    assert_close(scales, state.state_dict())
    assert_close(weights, arrays(model.state_dict()))


def test_scaling_gradient_reduction_is_refused_in_a_graph():
    assert Trainer(mlp(), mse, fp8_reduce=True).plan()["engine"] == "eager"
    if has_graph():
        with pytest.raises(UnsupportedError, match="go with a graph"):
            Trainer(mlp(), mse, fp8_reduce=True, engine="graph")
