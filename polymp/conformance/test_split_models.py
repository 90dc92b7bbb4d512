"""A split model gives the loss of the whole one, or is refused before any weight changes."""

import pytest

import polymp
from polymp import nn, ops
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    module,
    mse,
    native_layer,
    normal,
)

pytestmark = pytest.mark.ranks(2)
BATCH = {"x": normal(4, 6, 4), "y": normal(4, 6, 4, seed=1)}


def between_two_linears(function, width=8):
    def forward(self, x):
        return self.down(function(self.up(x)))

    return module(forward, up=nn.Linear(4, 8), down=nn.Linear(width, 4))


def gated(x):
    gate, values = ops.split(x, x.shape[-1] // 2, -1)
    return ops.sigmoid(gate) * values


def losses(model, **options):
    trainer = polymp.Trainer(model, mse, optimizer=polymp.SGD(0.5), **options)
    return [trainer.step(BATCH).loss for _ in range(3)]


def assert_refused(model, message, loss_fn=mse, **options):
    trainer = polymp.Trainer(model, loss_fn, **options)
    before = arrays(trainer.state_dict())
    for _ in range(2):
        with pytest.raises(polymp.SetupError, match=message):
            trainer.step(BATCH)
    assert_equal(arrays(trainer.state_dict()), before)


@each_engine
def test_parallel_linear_of_packed_weights_needs_its_own_style(engine):
    expected = losses(between_two_linears(gated, 4), engine="eager")
    polymp.init(seed=0, tp=2)
    model = polymp.parallelize(
        between_two_linears(gated, 4), {"up": "column_halves", "down": "row"}
    )
    assert_close(losses(model, engine=engine), expected)
    model = polymp.parallelize(between_two_linears(gated, 4), {"up": "column", "down": "row"})
    assert_refused(model, "changes the input of down", engine=engine)


def test_parallel_linear_plan_is_refused_if_code_needs_what_another_rank_has():
    polymp.init(tp=2)
    plan, scales = {"up": "column", "down": "row"}, polymp.tensor(normal(8))
    model = polymp.parallelize(between_two_linears(lambda x: ops.softmax(x, -1)), plan)
    assert_refused(model, "changes the input of down", precision="bf16", engine="eager")
    model = polymp.parallelize(between_two_linears(lambda x: x * scales), plan)
    assert_refused(model, "runs whole, but not split", engine="eager")

    polymp.init(tp=2, sequence_parallel=True)
    block = between_two_linears(ops.tanh)
    block = module(lambda self, x: self.inner(ops.cumsum(x, 1)), inner=block)
    model = polymp.parallelize(nn.Sequential(block), {**plan, "0": "sequence"})
    assert_refused(model, "changes the input of 0.inner.down", engine="eager")


def test_parallel_linear_plan_is_checked_without_a_trainer():
    polymp.init(tp=2)
    x, plan = polymp.tensor(BATCH["x"]), {"up": "column", "down": "row"}
    model = polymp.parallelize(nn.Sequential(between_two_linears(gated, 4)), plan)
    for called in model, model[0], model:
        with pytest.raises(polymp.SetupError, match=r"changes the input of (0\.)?down"):
            called(x)
    model = module(lambda self, x: ops.mean(self.up(x), -1), up=nn.Linear(4, 8))
    with pytest.raises(polymp.SetupError, match="changes the output"):
        polymp.parallelize(model, {"up": "column"})(x)

    calls = []
    model = between_two_linears(lambda x: (calls.append(None), x)[1])
    polymp.parallelize(model, plan)(x)
    assert len(calls) == 1
    assert "forward" not in vars(model)


def test_parallel_linear_check_of_a_plan_leaves_no_trace():
    calls = []
    polymp.init(tp=2)
    model = between_two_linears(lambda x: (calls.append(None), x)[1])
    losses(polymp.parallelize(model, {"up": "column", "down": "row"}), engine="eager")
    assert len(calls) == 3


def test_parallel_linear_plan_does_not_drop_a_hook():
    polymp.init(tp=2)
    model = nn.Sequential(native_layer("Linear", 4, 4))
    model[0].register_forward_pre_hook(lambda *_: None)
    with pytest.raises(polymp.SetupError, match="0 has a hook"):
        polymp.parallelize(model, {"0": "column_gather"})


def routed(keep):
    def forward(self, x):
        if self.training:
            keep(self, ops.mean(self.router(x) ** 2))
        return self.inner(x)

    blocks = (module(forward, inner=nn.Linear(4, 4), router=nn.Linear(4, 2)) for _ in "ab")
    return nn.Sequential(*blocks)


def test_trainer_refuses_a_loss_that_bypasses_a_stages_outputs():
    polymp.init(pp=2)

    def from_attributes(model, batch):
        return mse(model, batch) + sum(getattr(block, "aux_loss", 0.0) for block in model)

    model = routed(lambda block, loss: setattr(block, "aux_loss", loss))
    assert_refused(model, r"stage 0 keeps 0\..*aux_loss", from_attributes, engine="eager")

    def from_a_list(model, batch):
        collected.clear()
        return mse(model, batch) + sum(collected)

    collected = []
    model = routed(lambda _, loss: collected.append(loss))
    assert_refused(model, "keeps collected", from_a_list, engine="eager")
    model = routed(lambda block, loss: setattr(block, "aux_loss", ops.detach(loss)))
    assert_refused(model, r"stage 0 keeps 0\..*aux_loss", from_attributes, engine="eager")
    model = routed(lambda block, loss: setattr(block, "logged", ops.detach(loss)))
    first, *_, last = losses(model, engine="eager")
    assert last < first


def test_trainer_refuses_a_bypass_that_begins_later():
    polymp.init(pp=2)
    late = []
    model = routed(lambda block, loss: late and setattr(block, "aux_loss", loss))
    trainer = polymp.Trainer(model, mse, engine="eager")
    for _ in range(2):
        trainer.step(BATCH)
    late.append(True)
    with pytest.raises(polymp.SetupError, match="stage 0 keeps"):
        trainer.step(BATCH)


def test_trainer_refuses_a_penalty_on_another_stages_weights():
    def penalised(model, batch):
        penalty = sum(ops.sum(each * each) for each in model.parameters())
        return mse(model, batch) + penalty * float(model.training or is_frozen)

    polymp.init(pp=2)
    for is_frozen, message in (False, r"reads 0\.weight, 0\.bias"), (True, "changes the loss"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        for each in model[0].parameters():
            polymp.backend().autograd.set_requires_grad(each, not is_frozen)
        assert_refused(model, message, penalised, engine="eager")


@each_engine
def test_trainer_refuses_stages_that_do_not_do_what_forward_does(engine):
    def staged(forward):
        model = module(forward, first=nn.Linear(4, 4), last=nn.Linear(4, 4))
        model.pipeline_stages = lambda _: [[model.first], [model.last]]
        return model

    polymp.init(pp=2)
    model = staged(lambda self, x: self.last(self.first(x) * 1.01))
    assert_refused(model, "changes the model's output", engine=engine)
    first, *_, last = losses(staged(None), engine="eager")  # it has nothing but its stages
    assert last < first
