"""Paddle's own models, against Paddle's own training."""

import copy

import numpy as np
import paddle
import pytest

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
    assert trainer.step(batch).loss == pytest.approx(loss.item(), abs=1e-5)
    ours = trainer.state_dict()
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours[name].numpy(), expected.numpy(), atol=1e-5)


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
