"""Saving a trainer, and going on from that under any layout."""

import collections
import contextlib
import json
import resource
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import polymp
from polymp import Trainer, nn, ops, tensor
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    each_engine_with_a_slow_graph,
    has_graph,
    mlp,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)


def stored(checkpoint):
    """Every tensor, put together as the manual describes and without polymp."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    files = {name: load_file(checkpoint / name) for name in manifest["files"]}
    tensors = {}
    for name, about in manifest["tensors"].items():
        tensors[name] = np.zeros(about["shape"], about["dtype"])
        for part in about["parts"]:
            box = tuple(
                slice(at, at + n) for at, n in zip(part["offset"], part["shape"], strict=True)
            )
            tensors[name][box] = files[part["file"]][part["key"]]
    return tensors


def on_first_rank(action):
    group = polymp.current_mesh().world_group
    group.barrier()
    if group.rank == 0:
        action()
    group.barrier()


def steps(trainer, count, batch=mlp_batch):
    return [trainer.step(own_share(batch(trainer.steps))) for _ in range(count)]


def noisy_trainer(engine, precision, seed):
    polymp.init(seed=seed)
    model = nn.Sequential(
        native_layer("Linear", 5, 7), native_layer("BatchNorm1d", 7), native_layer("Dropout", 0.3),
        nn.Linear(7, 3), nn.Dropout(0.1),
    )  # fmt: skip
    return Trainer(
        model,
        mse,
        optimizer=polymp.AdamW(0.01),
        schedule=polymp.Schedule("cosine", warmup_steps=2, total_steps=10),
        precision=precision,
        fp8=polymp.FP8(window=3) if precision == "fp8" else None,
        loss_scale=polymp.LossScaler(2.0**19, growth_interval=3) if precision == "fp16" else None,
        micro_batch_size=3,
        zero=1,
        engine=engine,
    )


@each_engine
@pytest.mark.parametrize(("ranks", "precision"), [(1, "fp16"), (1, "fp8"), (2, "fp32")])
def test_checkpoint_resumes_bit_for_bit(engine, precision, tmp_path):
    unbroken = noisy_trainer(engine, precision, seed=0)
    before = steps(unbroken, 5)
    assert any(each.skipped for each in before) == (precision == "fp16")
    unbroken.save(tmp_path / "run", extra={"epoch": np.int64(2)})
    expected = steps(unbroken, 5)
    final = stored(unbroken.save(tmp_path / "unbroken"))
    assert any(name.startswith("fp8/") for name in final) == (precision == "fp8")
    for name in ("rewound", "new"):
        trainer = noisy_trainer(engine, precision, seed=1) if name == "new" else unbroken
        loaded = trainer.load(tmp_path / "run")
        assert (loaded.step, loaded.path.name, loaded.extra) == (5, "step-00000005", {"epoch": 2})
        assert repr(steps(trainer, 5)) == repr(expected)
        assert_equal(stored(trainer.save(tmp_path / name)), final)


def split_trainer(tp=1, pp=1, **options):
    """Odd sizes, a padded and tied vocabulary, native layers, and a frozen weight."""
    polymp.init(seed=0, tp=tp, pp=pp)
    table = nn.VocabParallelEmbedding(7, 5)
    inner = nn.Sequential(native_layer("Linear", 5, 6), nn.Tanh(), native_layer("Linear", 6, 5))
    polymp.parallelize(inner, {"0": "column", "2": "row"})
    polymp.backend().autograd.set_requires_grad(inner[2].bias, False)
    head = nn.VocabParallelHead(5, 7, tied_to=table, gather_output=True)
    model = nn.Sequential(table, inner, nn.LayerNorm(5), head)

    def loss_fn(model, batch):
        return ops.cross_entropy(model(batch["ids"]), batch["labels"])

    return Trainer(model, loss_fn, optimizer=polymp.AdamW(0.05), **options)


def token_batch(step):
    ids, labels = np.random.default_rng(step).integers(0, 7, (2, 12))
    return {"ids": ids, "labels": labels}


RELAYS = {
    2: [{"zero": 3}, {"tp": 2}, {"zero": 1}, {"pp": 2}, {"zero": 2}],
    4: [{"tp": 2, "zero": 3}, {"pp": 2, "zero": 2}, {"tp": 2, "zero": 1}],
}


@pytest.mark.ranks(2, 4)
@each_engine_with_a_slow_graph
def test_checkpoint_relays_through_layouts(engine, tmp_path):
    legs = RELAYS[polymp.current_mesh().world_size]
    plain = split_trainer(engine="eager")
    plain.save(tmp_path / "run")
    expected = [each.loss for each in steps(plain, 2 * len(legs), token_batch)]
    losses = []
    for layout in legs:
        trainer = split_trainer(engine=engine, **layout)
        source = trainer.load(tmp_path / "run").path
        again = stored(trainer.save(tmp_path / f"again{trainer.steps}"))
        for name, values in stored(source).items():
            if not name.startswith("random/"):
                assert_equal(again[name], values)
        losses += [each.loss for each in steps(trainer, 2, token_batch)]
        path = trainer.save(tmp_path / "run")
    assert_close(losses, expected, 1e-5)
    assert_close(trainer.state_dict(), arrays(plain.state_dict()), 1e-5)
    assert stored(path)["exp_avg/1.0.weight"].shape == (6, 5)
    assert "exp_avg/1.2.bias" not in stored(path)


@pytest.mark.ranks(2)
def test_checkpoint_ranks_write_and_read_only_their_own(tmp_path):
    def build():
        return Trainer(nn.Linear(64, 64), mse, zero=3, engine="eager")

    trainer = build()
    trainer.step({"x": normal(2, 64), "y": normal(2, 64)})
    path, rank = trainer.save(tmp_path), polymp.current_mesh().rank
    weights = [load_file(each) for each in sorted(path.glob("*.safetensors"))]
    sizes = [sum(v.size for k, v in each.items() if "random" not in k) for each in weights]
    assert sizes == [3 * 65 * 32] * 2
    other = path / f"rank-{1 - rank:05d}-000.safetensors"
    opened = []
    resumed = build()
    with pytest.MonkeyPatch.context() as patch:
        real = polymp.support.mapped_files.safe_open
        patch.setattr(
            "polymp.support.mapped_files.safe_open", lambda p, f: opened.append(p) or real(p, f)
        )
        resumed.load(path)
    assert len(opened) == 1
    assert other not in opened
    assert_equal(resumed.state_dict(), arrays(trainer.state_dict()))


def test_checkpoint_has_neutral_names_and_exact_buffers(tmp_path):
    linear, norm = native_layer("Linear", 2, 2), native_layer("BatchNorm1d", 2)
    model = module(lambda self, x: self.norm(self.linear(x)), linear=linear, norm=norm)
    model.register_buffer("count", tensor([16777217]))
    model.register_buffer("view", ops.transpose(tensor([[1.0, 2.0], [3.0, 4.0]]), 0, 1))
    model.register_buffer("half_table", tensor([8.34], "bfloat16"))
    trainer = Trainer(model, mse, engine="eager")
    found = stored(trainer.save(tmp_path))
    assert_close(
        linear(tensor([[1.0, 0.0]]))[0],
        found["weight/linear.weight"][:, 0] + found["weight/linear.bias"],
    )
    assert_equal(found["weight/norm.running_var"], [1, 1])
    assert_equal(found["weight/norm.num_batches_tracked"], 0)
    assert_equal(found["weight/view"], [[1, 3], [2, 4]])
    assert found["weight/half_table"].dtype.name == "bfloat16"
    before = arrays(trainer.state_dict())
    for buffer in (model.count, model.half_table):
        polymp.backend().tensors.zero_(buffer)
    trainer.load(tmp_path)
    assert_equal(trainer.state_dict(), before)
    assert polymp.to_numpy(model.count).tolist() == [16777217]


def test_checkpoint_keeps_each_parameters_step_count(tmp_path):
    def build(engine):
        model = module(print, always=[1.0], sometimes=[1.0])

        def loss_fn(model, batch):
            total = ops.sum(model.always**2 * batch["x"])
            return total + ops.sum(model.sometimes**2) if batch["both"] else total

        return Trainer(model, loss_fn, optimizer=polymp.AdamW(0.1), engine=engine)

    unbroken = build("eager")
    for both in (False, False, True):
        unbroken.step({"x": np.ones(1), "both": both})
    manifest = json.loads((unbroken.save(tmp_path) / "manifest.json").read_text())
    assert [about["updates"] for about in manifest["weights"].values()] == [3, 1]
    resumed = build(None)
    resumed.load(tmp_path)
    for trainer in (unbroken, resumed):
        trainer.step({"x": np.ones(1), "both": True})
    assert_close(resumed.state_dict(), arrays(unbroken.state_dict()))


def test_checkpoint_survives_a_turn_to_the_eager_engine(tmp_path):
    def reads_values(model, batch):
        return mse(model, batch) * float(abs(polymp.to_numpy(batch["x"])).max() > 0)

    unbroken = Trainer(mlp(), reads_values, optimizer=polymp.SGD(0.1, momentum=0.9), engine="eager")
    steps(unbroken, 2)
    unbroken.save(tmp_path)
    resumed = Trainer(mlp(), reads_values, optimizer=polymp.SGD(0.1, momentum=0.9))
    resumed.load(tmp_path)
    with pytest.warns(match="runs eagerly") if has_graph() else contextlib.nullcontext():
        assert steps(resumed, 2) == steps(unbroken, 2)


def test_checkpoint_stays_unless_it_was_saved_as_one_of_the_last_few(tmp_path):
    trainer = Trainer(mlp(), mse, engine="eager")
    for keep in None, None, None, None, 1, 1:
        steps(trainer, 1)
        trainer.save(tmp_path, keep=keep)
    assert [each.name[-1] for each in sorted(tmp_path.iterdir())] == [*"12346"]


def test_checkpoint_gives_extra_back_equal(tmp_path):
    extra = {"milestones": collections.Counter([2, 5]), "shape": (1, [2.5, None]), 3: {True: "a"}}
    trainer = Trainer(mlp(), mse, engine="eager")
    found = trainer.load(trainer.save(tmp_path, extra=extra)).extra
    assert (found, list(found["milestones"].elements())) == (extra, [2, 5])


@pytest.mark.ranks(1, 2)
def test_checkpoint_keeps_the_last_ones_and_overwrites_nothing(tmp_path):
    trainer = Trainer(mlp(), mse, engine="eager")
    on_first_rank((tmp_path / "notes.txt").touch)
    for _ in range(4):
        steps(trainer, 1)
        trainer.save(tmp_path, keep=2)
    names = ["notes.txt", "step-00000003", "step-00000004"]
    assert sorted(each.name for each in tmp_path.iterdir()) == names
    with pytest.raises(polymp.SetupError, match="already holds step 4"):
        trainer.save(tmp_path)
    trainer.save(tmp_path, overwrite=True, extra={"second": True})
    assert trainer.load(tmp_path).extra == {"second": True}
    assert trainer.load(tmp_path / "step-00000003").step == trainer.steps == 3
    for options, message in (
        ({"overwrite": True}, "already holds step 4"),
        ({"extra": {"a": print}}, "JSON"),
        ({"keep": 0}, "keep is 0"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            trainer.save(tmp_path, **options)
    assert sorted(each.name for each in tmp_path.iterdir()) == names


@pytest.mark.ranks(2)
def test_checkpoint_failing_on_one_rank_leaves_the_earlier_ones(tmp_path):
    mesh, trainer = polymp.current_mesh(), Trainer(mlp(), mse, zero=1, engine="eager")
    trainer.save(tmp_path, keep=1)
    steps(trainer, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]) if mesh.rank else limits)
    try:
        with pytest.raises(polymp.CheckpointError, match=r"Cannot save.*File too large"):
            trainer.save(tmp_path, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    on_first_rank(lambda: None)
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000000"]
    assert not steps(trainer, 1)[0].skipped
    assert trainer.load(tmp_path).step == 0


def flip_a_moment(path):
    data, values = path.read_bytes(), load_file(path)
    at = data.index(next(v for k, v in values.items() if k.startswith("exp_avg/")).tobytes())
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


DAMAGE = {
    "flipped": ("rank-00001-000.safetensors", flip_a_moment),
    "cut": ("rank-00000-000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
    "header": ("rank-00000-000.safetensors", lambda p: p.write_bytes(b"!" * p.stat().st_size)),
    "gone": ("rank-00001-000.safetensors", lambda path: path.unlink()),
    "edited": (
        "manifest.json",
        lambda p: p.write_text(p.read_text().replace('"step":1', '"step":2')),
    ),
    "newer": (
        "manifest.json",
        lambda p: p.write_text(p.read_text().replace('"version":3', '"version":9')),
    ),
    "nested": ("manifest.json", lambda path: path.write_text("[" * 100_000)),
    "no manifest": ("manifest.json", lambda path: path.unlink()),
}


@pytest.mark.ranks(2)
def test_checkpoint_damage_is_named_and_changes_nothing(tmp_path):
    trainer = Trainer(mlp(), mse, zero=1, engine="eager")
    steps(trainer, 1)
    good = trainer.save(tmp_path / "run")
    steps(trainer, 1)
    before = stored(trainer.save(tmp_path / "before"))
    for kind, (name, damage) in DAMAGE.items():
        copy = tmp_path / kind / good.name
        on_first_rank(lambda: (shutil.copytree(good, copy), damage(copy / name)))  # noqa: B023
        with pytest.raises(polymp.SetupError, match=f"{kind}/{good.name}/{name}"):
            trainer.load(copy.parent)
    after = stored(trainer.save(tmp_path / "after"))
    assert_equal(
        *({k: v for k, v in each.items() if "random" not in k} for each in (after, before))
    )


def test_checkpoint_that_does_not_fit_is_refused(tmp_path):
    trainer = Trainer(mlp(), mse, engine="eager")
    steps(trainer, 1)
    trainer.save(tmp_path)
    other = Trainer(nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 3, bias=False)), mse)
    listed = (
        r"(?s)0.weight is \(7, 5\), not \(8, 5\).*missing: 1.weight.*unexpected: 2.bias, 2.weight"
    )
    for load, message in (
        (lambda: other.load(tmp_path), listed),
        (lambda: Trainer(mlp(), mse, optimizer=polymp.SGD()).load(tmp_path), "AdamW.*not fit SGD"),
        (lambda: trainer.load(tmp_path / "absent"), "absent is no folder"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            load()


@pytest.mark.ranks(2)
def test_checkpoint_under_another_layout_draws_new_masks(tmp_path):
    def masks(trainer):
        return trainer.step(np.ones((2, 64), np.float32)).metrics["mask"]

    def build(**layout):
        polymp.init(seed=0, **layout)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

        def loss_fn(model, x):
            return {
                "loss": ops.mean(model(x)),
                "mask": ops.sum(ops.dropout(x) * ops.arange(64, "float32") ** 2),
            }

        return Trainer(model, loss_fn, engine="eager")

    first = build(pp=2)
    masks(first)
    first.save(tmp_path)
    at_the_start, resumed = masks(build()), build()
    resumed.load(tmp_path)
    assert masks(resumed) != at_the_start
