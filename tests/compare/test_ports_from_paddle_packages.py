"""Real Paddle architectures, ported and held to Paddle's own results on the other backends."""

import functools
import json
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "porting"
# With a "+", a model also follows five steps of Paddle's own optimizer.
QUICK = ("pp_lcnet+", "crnn+", "swin", "llama+")
OF_PADDLE = (
    "lenet", "alexnet", "vgg", "resnet+", "resnext", "mobilenet_v1", "mobilenet_v2", "mobilenet_v3",
    "densenet", "squeezenet", "shufflenet", "googlenet", "inception", "transformer+",
)  # fmt: skip
OF_PACKAGES = (
    "pp_hgnet_v2", "efficientnet", "vit+", "pp_liteseg", "deeplab", "segformer", "ocr_recognizer",
    "ocr_detector", "rt_detr", "ernie+",
)  # fmt: skip
MORE = (
    "ghostnet", "resnest", "mobilevit", "convnext", "pvt_v2", "levit", "bisenet", "fast_scnn",
    "topformer", "ocr_tiny", "roformer", "albert",
)  # fmt: skip
# With QUICK, these use every operator and stock layer that any of the above does.
COVERING = ("ernie+", "rt_detr", "roformer", "segformer", "convnext", "ocr_tiny", "ocr_detector")
TRAINING = """
import sys, numpy as np, torch, polymp
torch.manual_seed(0)
model, x = polymp.load_model(sys.argv[1]), torch.randn(4, 3, 7, 9)
model(x).sin().mean().backward()
torch.optim.SGD(model.parameters(), 1.0).step()
polymp.save_weights(model, "trained.pdparams")
np.savez("expected", x=x.numpy(), y=model.eval()(x).detach().numpy())
"""
LOADING = """
import sys, numpy as np, paddle
sys.path.append(sys.argv[1])
from varied_paddle_model import build
model, (x, y) = build(), np.load("expected.npz").values()
model.eval()
assert np.abs(model(paddle.to_tensor(x)).numpy() - y).max() > 0.1
assert model.set_state_dict(paddle.load("trained.pdparams")) == ([], [])
np.testing.assert_allclose(model(paddle.to_tensor(x)).numpy(), y, atol=1e-5)
"""


def test_weights_trained_on_pytorch_load_into_the_original_class(run_on, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_on("torch", "-c", TRAINING, SCRIPTS.with_name("fixtures") / "model-2")
    run_on("paddle", "-c", LOADING, SCRIPTS)


@pytest.fixture(scope="session")
def ported(run_on, tmp_path_factory):
    @functools.cache
    def ported(names):
        folder = tmp_path_factory.mktemp("ports")
        run_on("paddle", SCRIPTS / "paddle_reference.py", folder, *names)
        return folder

    return ported


def check(run_on, backend, folder, names):
    printed = run_on(backend, SCRIPTS / "follow_paddle.py", folder, *names).stdout
    for name, gaps in json.loads(printed.splitlines()[-1]).items():
        print(name, gaps)
        if backend == "torch":
            assert gaps["value"] < 2e-5, name
            assert gaps["gradient"] < 2e-4, name
        if name.endswith("+"):
            assert gaps["losses"] < min(1e-4, gaps["learnt"] / 20), name
            assert gaps["engine"] == ("graph" if backend == "oneflow" else "eager")


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(COVERING, marks=pytest.mark.slow)], ids=["quick", "covering"]
)
def test_ports_match_paddle_on_pytorch(run_on, ported, names):
    check(run_on, "torch", ported(names), names)


@pytest.mark.slow
@pytest.mark.zoo
@pytest.mark.parametrize(
    "names", [OF_PADDLE, OF_PACKAGES, MORE], ids=["paddle", "packages", "more"]
)
def test_the_rest_match_too_and_bring_no_other_operator(run_on, ported, operators, names):
    rest = tuple(name for name in names if name not in COVERING)
    check(run_on, "torch", ported(rest), rest)
    assert operators(rest) <= operators(QUICK) | operators(COVERING)


@pytest.mark.slow
def test_ports_follow_paddles_steps_in_oneflows_graph(run_on, ported):
    check(run_on, "oneflow", ported(QUICK), QUICK[:2])
