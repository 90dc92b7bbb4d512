"""`save_model` on Paddle: what a port keeps of its original, and what is refused."""

import random
import re
import runpy
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional
from typer.testing import CliRunner
from varied_paddle_model import build, example

import polymp
from polymp.cli import app
from polymp.porting.folder import ModelFolder
from polymp.porting.source import source_of
from polymp.weights import entries


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model, folder = build(), tmp_path_factory.mktemp("port") / "varied"
    before = {name: x.numpy() for name, x in model.state_dict().items()}
    report = polymp.save_model(model, folder, example())
    np.testing.assert_equal({name: x.numpy() for name, x in model.state_dict().items()}, before)
    assert model.training
    assert model.mix.bias.stop_gradient
    assert all(each.grad is None for each in model.parameters())
    assert report.inputs[1] == "mask: float32 [any, 3, any, any], optional"
    return folder


def test_the_port_has_the_originals_tensors_ties_and_settings(folder):
    model, port = build(), polymp.load_model(folder, check=True)
    found, expected = ({x.name: x.shape for x in entries.describe(each)} for each in (port, model))
    assert found == expected
    assert port.head.weight is port.mix.weight
    assert type(port.mix) is polymp.nn.Linear
    assert port.stem.conv.weight.optimize_attr == {"learning_rate": 0.25}
    assert not port.stem.norm.weight.need_clip


def test_the_source_gives_the_originals_results_and_refuses_its_other_branch(folder, tmp_path):
    (tmp_path / "model.py").write_text(source_of(ModelFolder(folder).program))
    port, (image, _) = runpy.run_path(tmp_path / "model.py")["load"](folder), example(5, 3, 7, 11)
    np.testing.assert_allclose(port(image).numpy(), build()(image).numpy(), atol=1e-5)
    with pytest.raises(polymp.SetupError, match=r"only where .*20"):
        port(paddle.ones([2, 3, 6, 50]))


def test_trained_weights_load_back_into_the_original_class(folder, run, tmp_path):
    port, (image, _) = polymp.load_model(folder), example(5, 3, 7, 11)
    port(image).square().mean().backward()
    paddle.optimizer.SGD(0.5, port.parameters()).step()
    polymp.save_model(port, tmp_path / "trained")
    run("-m", "polymp", "convert", tmp_path / "trained", tmp_path / "trained.pdparams")
    model = build()
    assert model.set_state_dict(paddle.load(str(tmp_path / "trained.pdparams"))) == ([], [])
    model.eval()
    np.testing.assert_allclose(model(image).numpy(), port.eval()(image).numpy(), atol=1e-5)


def test_a_saved_model_refuses_the_sizes_that_its_port_does(folder, run, tmp_path):
    run("-m", "polymp", "convert", folder, tmp_path / "saved", "--to", "paddle-inference")
    saved, model = paddle.jit.load(str(tmp_path / "saved" / "inference")), build()
    model.eval()
    inputs = example(1, 3, 7, 11)
    np.testing.assert_allclose(saved(*inputs).numpy(), model(*inputs).numpy(), atol=1e-5)
    with pytest.raises(ValueError, match="shape"):
        saved(*example(1, 3, 7, 50))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("full_graph", [None, True, False])
def test_paddles_own_saving_of_a_port_points_to_convert(folder, tmp_path, full_graph):
    port, specs = polymp.load_model(folder), [paddle.static.InputSpec([None, 3, None, None])]
    if full_graph is not None:
        port = paddle.jit.to_static(port, specs, full_graph=full_graph)
    with pytest.raises(Exception, match="--to paddle-inference"):
        paddle.jit.save(port, str(tmp_path / "saved"), specs)


class Odd(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0
        self.register_buffer("average", paddle.zeros([]))

    def forward(self, x):
        return self.function(self, x)


def around(function):
    paddle.seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Odd(function)), nn.Linear(4, 4))


class Reversed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_hook(self, x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 0.9)
    return y


def through_a_view(self, x):
    y = x * 2
    y.reshape([-1])[0] = 5.0
    return y


def with_function_in_place(self, x):
    y = x * 2
    functional.relu_(y)
    return y


def with_average(self, x):
    self.average = self.average * 0.9 + x.detach().mean()
    return x


def with_counter(self, x):
    self.calls += 1
    return x * min(self.calls / 1000, 1)


FAULTS = {
    "PyLayer": (lambda self, x: Reversed.apply(x), "PyLayer"),
    "tensor hook": (with_hook, "hook on a tensor"),
    "view": (through_a_view, "write through a view|set_value"),
    "relu_": (with_function_in_place, "result differs"),
    "buffer": (with_average, "1.1.average"),
    "counter": (with_counter, "each call changes 1.1.calls"),
    "random": (lambda self, x: x * random.random(), r"random number from .* in 1.1"),
    "isinstance": (lambda self, x: x * (1 + (type(x) is paddle.Tensor)), "result differs"),
    "dynamic mode": (lambda self, x: x * (1 + paddle.in_dynamic_mode()), "in_dynamic_mode"),
    "no_grad": (lambda self, x: x * (1 + paddle.is_grad_enabled()), "under no_grad"),
    "if tensor": (lambda self, x: x if x.sum() > 0 else -x, r"tensor's value.*test_capture.py:\d+"),
    "numpy": (lambda self, x: x + paddle.to_tensor(x.numpy()), r"\.numpy\(\)"),
    "operator": (lambda self, x: x.lgamma(), r"operator lgamma, in 1.1 \(Odd\), at .*x.lgamma"),
    "indices": (
        lambda self, x: x * functional.max_pool1d(x, 4, return_mask=True)[1].astype("float32"),
        "further",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_static_graph_gets_wrong_is_refused(fault, tmp_path):
    function, message = FAULTS[fault]
    with pytest.raises(polymp.SetupError) as caught:
        polymp.save_model(around(function), tmp_path / "port", (paddle.randn([3, 5, 4]),))
    assert re.search(message, str(caught.value)), caught.value
    assert not any(tmp_path.iterdir())
    assert paddle.in_dynamic_mode()


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda self, x: sum(x[:, i : i + 1] for i in range(x.shape[1])), "[any, 5, 4]"),
        (lambda self, x: x / len(x), "[3, any, 4]"),
        (lambda self, x: x * float(np.sqrt(x.shape[1])), "[any, 5, 4]"),
        (lambda self, x: x * paddle.to_tensor(np.ones(x.shape[1:], "float32")), "[any, 5, 4]"),
    ],
)
def test_a_size_that_python_needs_is_fixed(function, sizes, tmp_path):
    report = polymp.save_model(around(function), tmp_path, (paddle.randn([3, 5, 4]),))
    assert report.inputs[0].endswith(sizes)


def test_a_batch_of_one_value_for_each_channel_passes_a_norm_as_in_paddle(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4)), paddle.randn([1, 4])
    assert not polymp.save_model(model, tmp_path, (x,)).conditions
    np.testing.assert_allclose(polymp.load_model(tmp_path)(x).numpy(), model(x).numpy(), atol=1e-6)


def test_the_command_ports_a_function_of_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "import paddle\ndef net(): return paddle.nn.Linear(3, 2), paddle.ones([2, 3])"
    (tmp_path / "net.py").write_text(source)
    done = CliRunner().invoke(
        app, "port net.py:net ported --python model.py", catch_exceptions=False
    )
    assert "input: float32 [any, 3]" in done.output
    assert runpy.run_path("model.py")["load"]("ported")(paddle.ones([5, 3])).shape == [5, 2]


def test_a_model_of_polymps_own_layers_is_sent_to_pytorch(tmp_path):
    model = nn.Sequential(nn.Tanh(), polymp.nn.Linear(4, 4))
    with pytest.raises(polymp.SetupError, match=r"1 \(Linear\) is .*POLYMP_BACKEND=torch"):
        polymp.save_model(model, tmp_path, (paddle.ones([2, 4]),))
