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
    "names",
    [
        QUICK,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (OF_PADDLE, OF_PACKAGES, MORE)),
    ],
    ids=["quick", "paddle", "packages", "more"],
)
def test_ports_match_paddle_on_pytorch(run_on, ported, names):
    check(run_on, "torch", ported(names), names)


@pytest.mark.slow
def test_ports_follow_paddles_steps_in_oneflows_graph(run_on, ported):
    check(run_on, "oneflow", ported(QUICK), QUICK[:2])
