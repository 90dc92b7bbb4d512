"""Paddle's own models, against Paddle's own training."""

import copy

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import polymp


def loss_fn(model, batch):
    return paddle.nn.functional.cross_entropy(model(batch[0]), batch[1])


@pytest.fixture
def resnet():
    paddle.seed(0)
    batch = paddle.randn([4, 3, 64, 64]), paddle.to_tensor([0, 1, 2, 1])
    return paddle.vision.models.resnet18(num_classes=3), batch


def test_resnet_trains_unchanged(resnet):
    theirs, batch = resnet
    trainer = polymp.Trainer(copy.deepcopy(theirs), loss_fn, optimizer=polymp.SGD(1e-3))
    loss = loss_fn(theirs, batch)
    loss.backward()
    paddle.optimizer.SGD(1e-3, theirs.parameters()).step()
    assert trainer.step(batch).loss == pytest.approx(loss.item(), abs=2e-6)
    ours = trainer.state_dict()
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours[name].numpy(), expected.numpy(), atol=2e-6)


def test_resnet_runs_in_bf16(resnet):
    model, (images, _) = resnet
    logits = polymp.PrecisionWrapper(model, "bf16")(images)
    assert (logits == logits.astype("bfloat16").astype("float32")).all()
    assert 0 < (logits - model(images)).abs().max() < 0.1


def test_loading_weights_into_a_trainers_model_takes_effect():
    model, batch = paddle.nn.Linear(2, 3), (paddle.ones([1, 2]), paddle.to_tensor([0]))
    trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.SGD(3.0))
    trainer.step(batch)
    model.set_state_dict({"weight": paddle.zeros([2, 3]), "bias": paddle.zeros([3])})
    trainer.step(batch)
    np.testing.assert_allclose(model.bias.numpy(), [2, -1, -1], atol=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_recompute_agrees_with_the_fast_linear(reentrant):
    """The replay comes after the wrapper's forward, and so runs Paddle's own product."""

    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            linears = [paddle.nn.Linear(96, 96) for _ in "ab"]
            self.block = paddle.nn.Sequential(linears[0], paddle.nn.Tanh(), linears[1])

        def forward(self, x):
            return recompute(self.block, x, use_reentrant=reentrant)

    paddle.seed(0)
    model, x, found = Net(), paddle.randn([2, 48, 96]), []
    x.stop_gradient = False
    for call in model, polymp.PrecisionWrapper(model, "fp32"):
        call(x).square().sum().backward()
        found.append([each.grad.numpy() for each in model.parameters()])
        model.clear_gradients()
    for plain, wrapped in zip(*found, strict=True):
        np.testing.assert_allclose(wrapped, plain, rtol=1e-4, atol=1e-4)


def test_the_fast_linear_gives_single_gradients_and_second_ones():
    x, weight = (
        paddle.to_tensor(np.full((80, 80), value, "float32"), stop_gradient=False)
        for value in (1, 2)
    )
    assert (paddle.grad(polymp.ops.linear(x, weight).sum(), weight)[0].numpy() == 80).all()
    (gradient,) = paddle.grad(polymp.ops.linear(x, weight).sum(), x, create_graph=True)
    gradient.sum().backward()
    assert (weight.grad.numpy() == 80).all()
