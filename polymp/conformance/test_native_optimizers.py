"""The framework's own optimizers in a trainer, against the same optimizers in a plain loop."""

import contextlib
import copy
import warnings

import pytest

import polymp
from polymp import Trainer, nn, ops
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    framework,
    mlp,
    mlp_batch,
    module,
    mse,
    native_optimizer,
    own_share,
)

TOLERANCE = 2e-5


def halving(make):
    """The optimizer that `make(rate)` gives, and its own scheduler, which halves the rate."""
    if hasattr(framework(), "optimizer"):
        scheduler = framework().optimizer.lr.ExponentialDecay(0.05, 0.5)
        return make(scheduler), scheduler
    optimizer = make(0.05)
    return optimizer, framework().optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def two_groups(model):
    """The second has a fifth of the rate and another decay. Paddle reads the rate as a factor."""
    rate = {"learning_rate": 0.2} if hasattr(framework(), "optimizer") else {"lr": 0.01}
    second = {"params": list(model[2].parameters()), "weight_decay": 0.3, **rate}
    return [{"params": list(model[0].parameters())}, second]


def plain_step(model, optimizer, seed, loss_fn=mse):
    batch = {key: polymp.tensor(rows) for key, rows in mlp_batch(seed).items()}
    for parameter in model.parameters():
        polymp.backend().autograd.set_grad(parameter, None)
    loss_fn(model, batch).backward()
    optimizer.step()


def step(trainer, seed=None):
    return trainer.step(own_share(mlp_batch(trainer.steps if seed is None else seed)))


def twins(build=mlp, **layout):
    polymp.init(seed=0, **layout)
    model = build()
    return model, copy.deepcopy(model)


def assert_same_weights(trainer, plain):
    assert_close(arrays(trainer.state_dict()), arrays(plain.state_dict()), TOLERANCE)


SHARED = {
    "AdamW": ("AdamW", {"weight_decay": 0.1}),
    "Adam": ("Adam", {"weight_decay": 0.1}),
    "SGD": ("SGD", {"weight_decay": 0.1}),
    "Nesterov": ("SGD", {"weight_decay": 0.1, "momentum": 0.8, "nesterov": True}),
}


def scheduled(model, kind):
    name, options = SHARED[kind]
    return halving(lambda lr: native_optimizer(name, two_groups(model), lr, **options))


@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 0), (2, 1), (2, 2), (2, 3)])
def test_trainer_follows_a_native_optimizer_with_groups_and_a_scheduler(kind, zero):
    check_follows(kind, zero=zero, engine="eager")


@pytest.mark.parametrize("kind", ["AdamW", "Nesterov"])
def test_trainer_follows_a_native_optimizer_in_its_default_engine(kind):
    check_follows(kind)


def check_follows(kind, **options):
    model, plain = twins()
    (optimizer, scheduler), (reference, its_scheduler) = (
        scheduled(m, kind) for m in (model, plain)
    )
    trainer = Trainer(model, mse, optimizer=optimizer, micro_batch_size=4, **options)
    for number in range(4):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert step(trainer).lr == pytest.approx(0.05 * 0.5**number)
            scheduler.step()
        plain_step(plain, reference, number)
        its_scheduler.step()
    assert_same_weights(trainer, plain)
    moments = {"SGD": 0, "Nesterov": 1}.get(kind, 2)
    share = 1 / 2 if options.get("zero") else 1
    assert trainer.plan()["optimizer_bytes"] == pytest.approx(66 * 4 * moments * share, rel=0.1)


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 3)])
def test_trainer_scales_clips_and_schedules_for_a_native_optimizer(zero):
    model, plain = twins()
    trainer = Trainer(
        model, mse, optimizer=native_optimizer("SGD", model.parameters(), momentum=0.5), zero=zero,
        schedule=lambda updates: 1 / (1 + updates), max_grad_norm=0.1, loss_scale=True,
        engine="eager",
    )  # fmt: skip
    weights = arrays(plain.state_dict())
    velocities = dict.fromkeys(weights, 0)
    for number in range(3):
        assert step(trainer).lr == pytest.approx(0.05 / (1 + number))
        polymp.load_weights(plain, weights)
        plain_step(plain, native_optimizer("SGD", plain.parameters(), 0.0), number)
        assert polymp.clip_grad_norm(plain, 0.1) > 0.1
        for name, gradient in arrays((n, p.grad) for n, p in plain.named_parameters()).items():
            velocities[name] = 0.5 * velocities[name] + gradient
            weights[name] = weights[name] - 0.05 / (1 + number) * velocities[name]
    assert_close(arrays(trainer.state_dict()), weights)


@pytest.mark.parametrize("kind", ["AdamW", "Nesterov"])
@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 1), (2, 3)])
def test_trainer_goes_on_from_the_state_that_an_optimizer_has(kind, zero):
    model, plain = twins()
    optimizer, reference = (scheduled(each, kind)[0] for each in (model, plain))
    for number in range(3):
        plain_step(model, optimizer, number)
    trainer = Trainer(model, mse, optimizer=optimizer, zero=zero)
    for number in range(3, 5):
        step(trainer, number)
    for number in range(5):
        plain_step(plain, reference, number)
    assert_same_weights(trainer, plain)
    if zero:
        with pytest.raises(polymp.SetupError, match=r"trainer\.save"):
            optimizer.state_dict()
    else:  # the optimizer is the user's still
        plain_step(model, optimizer, 5)
        plain_step(plain, reference, 5)
        assert_same_weights(trainer, plain)


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 0), (2, 2)])
def test_trainer_updates_only_what_an_optimizer_has_and_follows_a_new_group(zero):
    def build():
        layers = {"first": nn.Linear(5, 7), "last": nn.Linear(7, 3), "unused": nn.Linear(2, 2)}
        return module(lambda self, x: self.last(ops.tanh(self.first(x))), **layers)

    def head_only(model):
        head = [*model.last.parameters(), *model.unused.parameters()]
        return native_optimizer("AdamW", [{"params": head}], weight_decay=0.5)

    model, plain = twins(build)
    optimizer, reference = head_only(model), head_only(plain)
    trainer = Trainer(model, mse, optimizer=optimizer, zero=zero, engine="eager")
    for number in range(4):
        for each, own in ((model, optimizer), (plain, reference)) if number == 2 else ():
            add = getattr(own, "add_param_group", None) or own._add_param_group
            add({"params": list(each.first.parameters())})
        step(trainer)
        plain_step(plain, reference, number)
        assert_same_weights(trainer, plain)


def mlp_of_even_width():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
@pytest.mark.parametrize(("ranks", "layout"), [(1, "dp"), (2, "dp"), (2, "tp"), (2, "pp")])
def test_checkpoint_resumes_a_native_optimizer_and_its_scheduled_rate(name, layout, tmp_path):
    """AdamW is saved in polymp's terms, and RMSprop, which polymp has not got, as it is."""

    def make(seed):
        polymp.init(
            seed=seed, **{layout: polymp.current_mesh().world_size} if layout != "dp" else {}
        )
        model = mlp_of_even_width()
        plain = copy.deepcopy(model)
        if layout == "tp":
            polymp.parallelize(model, {"0": "column", "2": "row"})
        optimizer, scheduler = halving(lambda lr: native_optimizer(name, model.parameters(), lr))
        return Trainer(model, mse, optimizer=optimizer, engine="eager"), scheduler, plain

    trainer, scheduler, plain = make(seed=0)
    reference, its_scheduler = halving(lambda lr: native_optimizer(name, plain.parameters(), lr))
    for number in range(5):
        if number == 3:
            trainer.save(tmp_path, extra={"scheduler": scheduler.state_dict()})
            trainer, scheduler, _ = make(seed=1)
            step(trainer)  # state that the checkpoint must replace
            extra = trainer.load(tmp_path).extra
            getattr(scheduler, "load_state_dict", lambda _: None)(extra["scheduler"])
        assert step(trainer).lr == pytest.approx(0.05 * 0.5**number)
        scheduler.step()
        plain_step(plain, reference, number)
        its_scheduler.step()
    assert_same_weights(trainer, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_checkpoint_moves_between_native_and_polymp_optimizers_and_layouts(kind, tmp_path):
    options = {"weight_decay": 0.1} | ({"momentum": 0.8} if kind == "SGD" else {})
    _, plain = twins()
    reference = native_optimizer(kind, plain.parameters(), **options)
    for number, (is_native, zero) in enumerate([(1, 0), (0, 2), (1, 3), (1, 0), (1, 1), (0, 0)]):
        model, _ = twins()
        own = getattr(polymp, kind)(0.05, **options)
        optimizer = native_optimizer(kind, model.parameters(), **options) if is_native else own
        trainer = Trainer(model, mse, optimizer=optimizer, zero=zero, engine="eager")
        if number:
            trainer.load(tmp_path)
        step(trainer)
        trainer.save(tmp_path)
        plain_step(plain, reference, number)
        assert_same_weights(trainer, plain)


def test_checkpoint_keeps_an_unscheduled_rate_and_refuses_another_optimizer(tmp_path):
    def trainer_with(name, lr=0.05, order=1):
        model, _ = twins()
        optimizer = native_optimizer(name, list(model.parameters())[::order], lr)
        return Trainer(model, mse, optimizer=optimizer, engine="eager")

    for name in ("AdamW", "RMSprop"):
        step(first := trainer_with(name))
        first.save(tmp_path / name)
        (slower := trainer_with(name, lr=0.001)).load(tmp_path / name)
        assert step(slower).lr == pytest.approx(0.001)
    for saved, trainer, message in [
        ("AdamW", trainer_with("RMSprop"), "state of AdamW, which does not fit RMS"),
        ("RMSprop", trainer_with("AdamW"), "resumes only with that optimizer"),
        ("RMSprop", trainer_with("RMSprop", order=-1), "in another order"),
    ]:
        before = arrays(trainer.state_dict())
        with pytest.raises(polymp.SetupError, match=message):
            trainer.load(tmp_path / saved)
        assert_equal(arrays(trainer.state_dict()), before)


@each_engine
def test_trainer_runs_an_optimizer_that_polymp_lacks_or_says_why_not(engine):
    model, plain = twins()
    optimizer, reference = (
        native_optimizer("AdamW", m.parameters(), amsgrad=True) for m in (model, plain)
    )
    refusal = pytest.raises(polymp.SetupError, match="graph cannot run AdamW: it has amsgrad")
    with refusal if engine == "graph" else contextlib.nullcontext():
        trainer = Trainer(
            model, mse, optimizer=optimizer, engine="graph" if engine == "graph" else None
        )
        for number in range(3):
            step(trainer)
            plain_step(plain, reference, number)
        assert_same_weights(trainer, plain)


@pytest.mark.ranks(2)
def test_trainer_refuses_a_native_optimizer_where_it_would_be_wrong():
    model, _ = twins()
    before = arrays(model.state_dict())
    rmsprop = native_optimizer("RMSprop", model.parameters())
    with pytest.raises(polymp.SetupError, match=r"zero=3.*zero=0 under data or tensor or pipeline"):
        Trainer(model, mse, optimizer=rmsprop, zero=3)
    assert_equal(arrays(model.state_dict()), before)

    subclass = type("Mine", (type(native_optimizer("AdamW", model.parameters())),), {})
    for layout in ("tp", "pp"):
        model, _ = twins(**{layout: 2})
        optimizer = native_optimizer("AdamW", model.parameters())
        optimizer.__class__ = subclass
        with pytest.raises(polymp.SetupError, match=r"Mine cannot run under.*under data parallel"):
            Trainer(model, mse, optimizer=optimizer)

    model, other = twins()
    with pytest.raises(polymp.SetupError, match="4 trainable tensors that are no parameters"):
        Trainer(model, mse, optimizer=native_optimizer("AdamW", other.parameters()))


@pytest.mark.ranks(2)
def test_trainer_notices_a_scheduler_that_only_one_rank_steps():
    model, _ = twins()
    optimizer, scheduler = scheduled(model, "SGD")
    trainer = Trainer(model, mse, optimizer=optimizer, engine="eager")
    step(trainer)
    if polymp.current_mesh().rank == 0:
        scheduler.step()
    with pytest.raises(polymp.SetupError, match=r"rank 0 \(rate 0.025\) and rank 1 \(rate 0.05\)"):
        step(trainer)


@pytest.mark.ranks(2)
def test_trainer_refuses_an_optimizer_whose_state_another_trainer_holds(tmp_path):
    model, plain = twins()
    optimizer, reference = (native_optimizer("AdamW", each.parameters()) for each in (model, plain))
    step(first := Trainer(model, mse, optimizer=optimizer, zero=1, engine="eager"))
    first.save(tmp_path)
    second = Trainer(model, mse, optimizer=optimizer, engine="eager")
    with pytest.raises(polymp.SetupError, match="with an earlier Trainer"):
        step(second)
    second.load(tmp_path)
    step(second)
    for number in range(2):
        plain_step(plain, reference, number)
    assert_same_weights(second, plain)
    assert optimizer.state_dict()
