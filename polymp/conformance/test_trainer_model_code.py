"""Models whose own code checkpoints, hooks or writes to their weights, under each ZeRO stage."""

import numpy as np
import pytest

import polymp
from polymp import SGD, Trainer, nn, ops, tensor
from polymp.conformance.samples import (
    arrays,
    assert_close,
    checkpointed,
    framework,
    freeze,
    module,
    mse,
    native_layer,
    native_sgd,
    normal,
    own_share,
)
from polymp.native import walking

each_stage = pytest.mark.parametrize("zero", [0, 1, 2, 3])


def assert_trains_as_in_a_plain_loop(make, loss_fn=mse, tolerance=2e-6, **options):
    batches = [{"x": normal(4, 3, seed=n), "y": normal(4, 3, seed=n + 9)} for n in range(3)]
    polymp.init(seed=0)
    plain, model = make(), make()
    for source, target in zip(walking.slots(plain), walking.slots(model), strict=True):
        same = polymp.current_mesh().world_group.broadcast(source.tensor)
        for slot in source, target:
            polymp.backend().tensors.copy_(slot.tensor, same)
    trainable = filter(polymp.backend().autograd.requires_grad, plain.parameters())
    optimizer = native_sgd(trainable, 0.1)
    trainer = Trainer(model, loss_fn, optimizer=SGD(0.1), engine="eager", **options)
    for batch in batches:
        for parameter in plain.parameters():
            polymp.backend().autograd.set_grad(parameter, None)
        loss = loss_fn(plain, {key: tensor(rows) for key, rows in batch.items()})
        loss.backward()
        optimizer.step()
        assert_close(trainer.step(own_share(batch)).loss, polymp.to_numpy(loss), tolerance)
    assert_close(trainer.state_dict(), arrays(plain.state_dict()), tolerance)
    return trainer, plain


@each_stage
@pytest.mark.ranks(1, 2)
def test_trainer_updates_and_resumes_a_parameter_without_dimensions(zero, tmp_path):
    def make():
        return module(lambda self, x: self.inner(x) * self.scale, inner=nn.Linear(3, 3), scale=2)

    trainer, plain = assert_trains_as_in_a_plain_loop(make, zero=zero)
    assert abs(polymp.to_numpy(plain.scale) - 2) > 0.01
    trainer.save(tmp_path)
    resumed = Trainer(make(), mse, optimizer=SGD(0.1), engine="eager", zero=zero)
    resumed.load(tmp_path)
    assert_close(resumed.state_dict(), arrays(plain.state_dict()))


@each_stage
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
def test_trainer_with_one_block_twice_under_the_models_own_checkpointing(zero, reentrant):
    def forward(self, x):
        x = self.first(x)
        for block in self.block, self.block, self.lone, self.lone:
            x = checkpointed(block, x, reentrant)
        return self.block(x)

    def make():
        block = nn.Sequential(native_layer("Linear", 3, 3), nn.Tanh())
        return module(forward, first=nn.Linear(3, 3), block=block, lone=nn.Linear(3, 3, bias=False))

    def alone(self, x):
        freeze(x, frozen=False)
        return checkpointed(self.block, checkpointed(self.block, x, reentrant), reentrant)

    for micro_batch_size in None, 1:
        assert_trains_as_in_a_plain_loop(make, zero=zero, micro_batch_size=micro_batch_size)
    assert_trains_as_in_a_plain_loop(lambda: module(alone, block=nn.Linear(3, 3)), zero=zero)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.parametrize("way", ["attribute", "held", "state_dict", "kept since the start"])
def test_trainer_with_a_teacher_that_moves_in_forward(zero, way):
    def pairs(self):
        if way == "attribute":
            return [(self.teacher.weight, self.student.weight)]
        if way == "state_dict":
            states = self.teacher.state_dict(), self.student.state_dict()
            return list(zip(*(each.values() for each in states), strict=True))
        return list(zip(self.teacher.parameters(), self.student.parameters(), strict=True))

    def forward(self, x):
        held = pairs(self) if way == "held" else None
        with polymp.backend().autograd.no_grad():
            target = self.teacher(x)
            for teacher, student in held or self.kept() or pairs(self):
                teacher.add_((student - teacher) * 0.5)
            target = target + self.teacher(x)
        return self.student(x) + target

    def make():
        model = module(forward, student=nn.Linear(3, 3), teacher=nn.Linear(3, 3))
        freeze(*model.teacher.parameters())
        kept = pairs(model) if way == "kept since the start" else None
        model.kept = lambda: kept
        return model

    assert_trains_as_in_a_plain_loop(make, zero=zero)


@pytest.mark.ranks(2)
def test_trainer_zero_3_refuses_a_late_write_that_its_prefetch_has_missed():
    def forward(self, x):
        x = self.first(x)
        for weight in late:
            polymp.backend().tensors.scale_(weight, 0.5)
        return self.second(x)

    model, late = module(forward, first=nn.Linear(3, 3), second=nn.Linear(3, 3)), []
    trainer, x = Trainer(model, lambda m, x: ops.mean(m(x)), zero=3, engine="eager"), normal(2, 3)
    for _ in range(2):
        trainer.step(x)
    late.append(model.second.weight)
    with pytest.raises(polymp.SetupError, match="had prefetched it"):
        trainer.step(x)
    whole = trainer.whole_model()
    polymp.backend().tensors.scale_(whole.second.weight, 0.5)
    expected = ops.mean(whole.second(whole.first(tensor(x))))
    assert_close(trainer.step(x).loss, polymp.to_numpy(expected))


@pytest.mark.ranks(2)
def test_trainer_zero_3_with_a_trainable_weight_that_forward_rescales():
    def forward(self, x):
        polymp.backend().tensors.scale_(self.weight, 0.5)
        return x * self.weight

    assert_trains_as_in_a_plain_loop(lambda: module(forward, weight=[1.0, 2.0, 3.0]), zero=3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recompute", [False, "0"])
def test_trainer_zero_3_with_weight_norm_and_a_hook_that_reads_a_weight(recompute):
    def make():
        normed = framework().nn.utils.weight_norm(native_layer("Linear", 3, 3))
        hooked = native_layer("Linear", 3, 3)
        hooked.register_forward_pre_hook(lambda layer, args: (args[0] * layer.bias + args[0],))
        return nn.Sequential(nn.Sequential(normed, nn.Tanh()), hooked)

    trainer, plain = assert_trains_as_in_a_plain_loop(make, zero=3, recompute=recompute)
    x = tensor(normal(2, 3))
    assert_close(trainer.whole_model()(x), polymp.to_numpy(plain(x)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_trainer_with_a_native_recurrent_layer(kind, zero):
    def forward(self, x):
        steps = ops.reshape(ops.cat([x, -x], 1), [-1, 2, 3])
        return ops.sum(self.recurrent(steps)[0], 1)

    def make():
        options = {} if polymp.backend().spec.framework == "paddle" else {"batch_first": True}
        return module(forward, recurrent=native_layer(kind, 3, 3, 2, **options))

    assert_trains_as_in_a_plain_loop(make, zero=zero)


@pytest.mark.ranks(2)
def test_trainer_zero_3_refuses_ranks_that_run_different_layers():
    rank = polymp.current_mesh().rank
    model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    trainer = Trainer(model, lambda m, x: ops.mean(m[rank](x)), zero=3, engine="eager")
    before = arrays(trainer.state_dict())
    with pytest.raises(polymp.SetupError, match="used different weights"):
        trainer.step(np.ones((1, 2)))
    assert_close(trainer.state_dict(), before, 0)
