"""`polymp.testing.assert_same`. This process has no framework, so the builders import theirs."""

import configparser
import ctypes
import os
import re
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import polymp
from polymp import nn, ops
from polymp.testing import assert_same

ROOT = Path(__file__).parents[2]
X = np.random.default_rng(0).standard_normal((8, 5, 6))
TWO = ["torch", "paddle"]


def net(fault=None, on="paddle"):
    fault = fault if polymp.backend().name == on else None

    class Gate(nn.Module):
        def forward(self, x):
            if fault == "detach":
                return x * ops.detach(ops.sigmoid(x))
            is_doubled = fault == "evaluation" and not self.training
            is_doubled |= fault == "no_grad" and not polymp.backend().autograd.is_recording()
            return x * ops.sigmoid(x) * (2 if is_doubled else 1)

    return nn.Sequential(
        nn.Linear(6, 6, bias=fault != "bias"),
        nn.LayerNorm(6, 1e-3 if fault == "epsilon" else 1e-5),
        nn.BatchNorm1d(5, momentum=0.2 if fault == "momentum" else 0.1),
        Gate(),
        nn.Dropout(0.9 if fault == "rate" else 0.1),
        nn.Linear(6, 3),
    )


def portable(name, *arguments):
    return getattr(nn, name)(*arguments)


def test_a_right_module_passes():
    assert_same(net, X)
    assert_same(net, X, precision="bf16")
    assert_same(partial(portable, "LayerNorm", 6, 0.1), X)


@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        ("epsilon", "training mode: forward, layer 1, output", "1e-05 in torch and 0.001 in"),
        ("momentum", "training mode: forward, layer 2, running_var", "a different momentum"),
        ("rate", "training mode: forward, layer 4, dropout rate", "0.1 in torch and 0.9 in"),
        ("detach", "training mode: backward, layer 3, gradient of the input", "a detach"),
        ("evaluation", "evaluation mode: forward, layer 3, output", "2 times as large"),
        ("no_grad", "evaluation mode: forward without gradients, layer 3", "2 times as large"),
        ("bias", "training mode: initial weights, layer 0 (torch), bias", "lacks 0.bias"),
    ],
)
@pytest.mark.parametrize("on", ["paddle", "oneflow"])
def test_a_fault_is_named_with_its_backend_layer_and_line(fault, place, cause, on):
    with pytest.raises(AssertionError) as caught:
        assert_same(partial(net, fault, on), X)
    message = str(caught.value)
    assert message.startswith(f"{on} differs from torch in {place}"), message
    assert message.count(" differs from ") == 1
    assert cause in message.partition("Likely cause: ")[2]
    path, line = re.search(r"\.forward, (.+):(\d+)", message).groups()
    assert "def forward" in Path(path).read_text().splitlines()[int(line) - 1]
    assert (Path(path).name == Path(__file__).name) == ("layer 3" in place)


def without_weights(fault=None):
    is_wrong = fault is not None and polymp.backend().name == "paddle"

    class Function(nn.Module):
        def forward(self, x, ids):
            y = ops.where(x > 1, np.inf, x * ops.unsqueeze(ops.astype(ids, "float32"), 2))
            results = [y, ops.argmax(x, -1), ops.tanh(x)]
            wrong = {
                "masked": lambda: [y * 1.01, *results[1:]],
                "integers": lambda: [y, ops.argmax(-x, -1), results[2]],
                "shape": lambda: [*results[:2], ops.flatten(results[2], 1)],
                "fewer": lambda: results[:2],
                "detach": lambda: [*results[:2], results[2] + x - ops.detach(x)],
            }
            return wrong[fault]() if is_wrong else results

    return Function()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("masked", "output 0"),
        ("integers", "output 1"),
        ("shape", r"\[8, 5, 6\] floats in torch and \[8, 30\] floats in paddle"),
        ("fewer", "only torch returns it"),
        ("detach", "gradient of the input"),
    ],
)
def test_every_result_of_a_module_without_weights_is_compared(fault, words):
    ids = np.arange(40).reshape(8, 5)
    assert_same(without_weights, X, ids)
    with pytest.raises(AssertionError, match=words):
        assert_same(partial(without_weights, fault), X, ids, backends=TWO)


def test_a_tolerance_replaces_the_precisions():
    assert_same(partial(net, "epsilon"), X, backends=TWO, tolerance=0.1)
    with pytest.raises(AssertionError, match=r"tolerance 1\.00e-12"):
        assert_same(net, X, backends=TWO, tolerance=1e-12)


def torch_encoder():
    import torch

    return torch.nn.TransformerEncoderLayer(6, 2, 12, 0.2, "gelu", batch_first=True)


def paddle_encoder(heads=2):
    import paddle

    layer = paddle.nn.TransformerEncoderLayer(6, heads, 12, 0.2, "gelu")
    return paddle.nn.Sequential(("block", layer))


def test_a_port_with_other_names_and_split_attention_gets_the_weights():
    assert_same({"torch": torch_encoder, "paddle": paddle_encoder}, X)
    assert_same({"paddle": paddle_encoder, "torch": torch_encoder}, X)
    place = r"layer self_attn \(torch\) / block.self_attn \(paddle\)"
    with pytest.raises(AssertionError, match=f"(?s){place}.*norm1 = block.norm1"):
        assert_same({"torch": torch_encoder, "paddle": partial(paddle_encoder, 3)}, X)


def native(name, *arguments):
    framework = __import__(polymp.backend().spec.framework)
    return (getattr(framework.nn, name, None) or getattr(framework.nn, name[:-1] + "D"))(*arguments)


@pytest.mark.parametrize("name", ["Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"])
def test_the_frameworks_other_dropout_layers_share_their_masks(name):
    x = X.reshape(8, 5, 2, 3, *[1] * (name == "Dropout3d"))
    assert_same(partial(native, name, 0.3), x, backends=TWO if "Alpha" in name else None)


def failing(how):
    if polymp.backend().name == "paddle":
        print("about to", how)
        if how == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if how == "hang":
            ctypes.PyDLL(None).sleep(100)  # which holds the GIL
        raise ValueError("no such layer")
    return nn.Tanh()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "raised an error.*no such layer"),
        ("crash", "crashed"),
        ("hang", "took more than 2 s"),
    ],
)
def test_a_worker_that_fails_takes_only_its_test_along(how, words, monkeypatch):
    assert_same(net, X, backends=TWO)
    monkeypatch.setenv("POLYMP_TEST_TIMEOUT", "2")
    with pytest.raises(AssertionError) as caught:
        assert_same(partial(failing, how), X, backends=TWO)
    monkeypatch.delenv("POLYMP_TEST_TIMEOUT")
    assert re.match(f"(?s)paddle {words}", str(caught.value))
    assert "in failing" in str(caught.value)
    assert_same(net, X, backends=TWO)


@pytest.mark.parametrize(
    ("python", "words"),
    [("", "is not installed"), ("absent", "is missing"), ("TORCH", "crashed.*needs the package")],
)
def test_a_missing_backend_fails(python, words, monkeypatch):
    monkeypatch.setenv("POLYMP_PYTHON_PADDLE", os.environ.get(f"POLYMP_PYTHON_{python}", python))
    with pytest.raises(AssertionError, match=f"(?s)^paddle {words}"):
        assert_same(net, X, backends=TWO)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((lambda: None, X), {}, "top level"),
        ((net, [1.0]), {}, "must be a NumPy array"),
        ((net, X), {"backends": ["torch"]}, "two backends"),
        ((net, X), {"backends": ["torch", "padle"]}, "Did you mean 'paddle'"),
        (({"torch": net}, X), {"backends": TWO}, "for paddle"),
        ((net, X), {"precision": "half"}, "precision"),
        ((net, X), {"tolerance": 0}, "tolerance"),
    ],
)
def test_wrong_arguments_are_refused(arguments, options, words):
    with pytest.raises(polymp.SetupError, match=words):
        assert_same(*arguments, **options)


NOTING = """
import os, time, numpy as np, pytest, polymp
from polymp.testing import assert_same

def build():
    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(float(os.environ.get("NAP", 0)))
    return polymp.nn.Tanh()

@pytest.mark.parametrize("number", range(4))
def test(number):
    with open("testers", "a") as file:
        print(os.getpid(), file=file)
    assert_same(build, np.ones(3), backends=["paddle", "oneflow"])
"""


def pids(path):
    return set(map(int, path.read_text().split())) if path.exists() else set()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_xdist_shares_one_worker_a_backend_and_none_outlives_the_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test_noting.py").write_text(NOTING)
    run("-m", "pytest", "-n", 2, "--import-mode=importlib", PYTEST_ADDOPTS="", TMPDIR=str(tmp_path))
    assert len(pids(Path("testers"))) == len(pids(Path("pids"))) == 2
    assert not any(map(is_alive, pids(Path("pids"))))
    assert not list(tmp_path.glob("polymp-*"))


@pytest.mark.slow
def test_a_busy_worker_does_not_outlive_a_run_that_is_killed(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("test_noting.py").write_text(NOTING)
    process = start("-m", "pytest", NAP="1000", PYTEST_ADDOPTS="")
    wait_until(lambda: pids(Path("pids")))
    workers = [each.pid for each in psutil.Process(process.pid).children()]
    assert len(workers) == 2
    process.kill()
    wait_until(lambda: not any(map(is_alive, workers)))


def test_the_example_library_passes_and_fails_as_the_manual_shows(run_on, tmp_path, monkeypatch):
    example, manual = (
        ROOT / "examples" / "ci",
        (ROOT / "docs" / "cross-framework-ci.md").read_text(),
    )
    code, shown = re.search(r"```py\n(.*?)```.*?```text\n(.*?)```", manual, re.S).groups()
    monkeypatch.chdir(shutil.copytree(example, tmp_path / "ci"))
    Path("tests/test_norm.py").write_text(code)
    monkeypatch.setenv("PYTEST_ADDOPTS", "")
    tox = configparser.ConfigParser()
    tox.read("tox.ini")
    command = tox["testenv:torch"]["commands"].removesuffix("{posargs}").split()
    printed = run_on("torch", "-m", *command, code=1).stdout
    assert "1 failed, 5 passed" in printed
    plain = partial(re.sub, r"error \S+|\S*site-packages/", "")
    assert plain(shown) in plain(printed)
