"""What Paddle lets parameters and optimizers say about an update, against its plain loop."""

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.regularizer import L1Decay, L2Decay

import polymp
from polymp.conformance.samples import arrays, assert_close, mlp_batch, own_share


def model_with_settings():
    paddle.seed(0)
    first = nn.Linear(5, 8, paddle.ParamAttr(learning_rate=0.5), paddle.ParamAttr(need_clip=False))
    last = nn.Linear(
        8,
        3,
        paddle.ParamAttr(regularizer=L1Decay(0.05)),
        paddle.ParamAttr(regularizer=L2Decay(0.7)),
    )
    return nn.Sequential(first, nn.Tanh(), last)


def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])


def in_groups(model, **second):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **second}]


def adamw(model, **options):
    options = {"parameters": model.parameters(), "weight_decay": 0.1, "epsilon": 1e-2, **options}
    return optimizer.AdamW(0.05, **options)


def by_norm():
    return nn.ClipGradByGlobalNorm(0.2)


NATIVE = {
    "AdamW, global norm": lambda m: adamw(m, grad_clip=by_norm()),
    "AdamW, own norm": lambda m: adamw(m, grad_clip=nn.ClipGradByNorm(0.1)),
    "AdamW, value": lambda m: adamw(m, grad_clip=nn.ClipGradByValue(0.03, -0.01)),
    "AdamW, some decay": lambda m: adamw(m, apply_decay_param_fun=lambda name: ".w_" in name),
    "AdamW, groups": lambda m: adamw(
        m, parameters=in_groups(m, beta1=0.5, learning_rate=2.0), grad_clip=by_norm()
    ),
    "Adam": lambda m: optimizer.Adam(0.05, parameters=m.parameters(), weight_decay=L1Decay(0.1)),
    "SGD": lambda m: optimizer.SGD(0.1, m.parameters(), weight_decay=0.2, grad_clip=by_norm()),
    "Momentum": lambda m: optimizer.Momentum(0.1, 0.8, m.parameters(), weight_decay=0.2),
    "Momentum, groups": lambda m: optimizer.Momentum(
        0.1, 0.8, in_groups(m, momentum=0.0, weight_decay=L1Decay(0.1)), weight_decay=0.2
    ),
}
OWN = {
    "AdamW, global norm": polymp.AdamW(0.05, eps=1e-2, weight_decay=0.1),
    "SGD": polymp.SGD(0.1, weight_decay=0.2),
}


def plain_steps(model, native, seeds):
    for seed in seeds:
        loss_fn(model, {k: paddle.to_tensor(v) for k, v in mlp_batch(seed).items()}).backward()
        native.step()
        native.clear_grad()
    return arrays(model.state_dict())


def check(name, is_native, zero=0, **layout):
    polymp.init(**layout)
    model, plain = model_with_settings(), model_with_settings()
    expected = plain_steps(plain, NATIVE[name](plain), range(4))
    if "tp" in layout:
        polymp.parallelize(model, {"0": "column", "2": "row"})
    options = (
        {"optimizer": NATIVE[name](model)}
        if is_native
        else {"optimizer": OWN[name], "max_grad_norm": 0.2}
    )
    trainer = polymp.Trainer(model, loss_fn, zero=zero, loss_scale=True, **options)
    for seed in range(4):
        trainer.step(own_share(mlp_batch(seed)))
    assert_close(arrays(trainer.state_dict()), expected, 2e-5)


def check_all(**layout):
    for is_native, names in ((True, NATIVE), (False, OWN)):
        for name in names:
            print(name, is_native)  # shown if it fails
            check(name, is_native, **layout)


def test_a_parameter_has_its_own_rate():
    polymp.init()
    own = paddle.ParamAttr(initializer=nn.initializer.Constant(1), learning_rate=0.5)
    layer = nn.Linear(1, 1, own, bias_attr=False)
    adam = polymp.AdamW(1.0, weight_decay=0.1)
    polymp.Trainer(layer, lambda model, x: model(x).mean(), optimizer=adam).step(np.ones((1, 1)))
    assert layer.weight.item() == pytest.approx(0.45, abs=1e-5)


def test_settings_take_effect_on_one_rank():
    check_all()


@pytest.mark.parametrize("layout", [{}, {"zero": 2}, {"zero": 3}, {"tp": 2}, {"pp": 2}], ids=str)
def test_settings_take_effect_on_two_ranks(on_two_ranks, layout):
    on_two_ranks("test_own_settings", "check_all", **layout)


def check_state_from_a_file():
    """`set_state_dict` keeps the state aside until the first step, under Paddle's own names."""
    polymp.init()
    model, plain = model_with_settings(), model_with_settings()
    expected = plain_steps(plain, adamw(plain), range(5))
    plain_steps(model, earlier := adamw(model), range(3))
    trainer = polymp.Trainer(model, loss_fn, optimizer=(native := adamw(model)), zero=3)
    native.set_state_dict(earlier.state_dict())
    for seed in range(3, 5):
        trainer.step(own_share(mlp_batch(seed)))
    assert_close(arrays(trainer.state_dict()), expected, 2e-5)


def check_refusals():
    polymp.init(pp=2)
    model = model_with_settings()
    clipping = optimizer.RMSProp(0.1, parameters=model.parameters(), grad_clip=by_norm())
    for native, message in [
        (clipping, "RMSProp cannot run under pipeline parallel"),
        (optimizer.LBFGS(parameters=model.parameters()), "such as a closure"),
        (adamw(model, lazy_mode=True), "rows of a sparse gradient"),
    ]:
        with pytest.raises(polymp.SetupError, match=message):
            polymp.Trainer(model, loss_fn, optimizer=native)


@pytest.mark.parametrize("function", ["check_state_from_a_file", "check_refusals"])
def test_an_optimizer_on_two_ranks(on_two_ranks, function):
    on_two_ranks("test_own_settings", function)
