"""The composed methods of `polymp.interfaces`, through a backend that overrides none of them."""

import inspect
import os
import re
import runpy
from pathlib import Path

import pytest
import torch

import polymp
from polymp.interfaces.autograd import Autograd
from polymp.interfaces.kernels import Kernels
from polymp.interfaces.modules import Modules
from polymp.interfaces.runtime import Runtime, Transport
from polymp.interfaces.tensors import Tensors

SOURCE = Path(__file__).with_name("minimal_backend") / "polymp_minimal.py"
PRIMITIVES = Tensors, Autograd, Kernels, Runtime, Transport
ALONE = [
    "test_operator", "layer_batch_norm", "convolutional_network", "llama_matches",
    "precision_rounds_operands and False", "trainer_optimizers",
]  # fmt: skip
IN_PAIRS = [
    "strided and native and (float16 or int64 or bool)", "keep_a_nan and native",
    "all_reduce_main_gradient", "vocabulary_of_any_size", "trainer_zero_with",
]  # fmt: skip


@pytest.fixture(scope="module")
def minimal():
    return runpy.run_path(str(SOURCE))


def test_a_backend_has_at_most_fifty_methods_to_write(minimal):
    for contract in PRIMITIVES:
        written = vars(minimal[f"Minimal{contract.__name__}"]).items()
        methods = {name for name, member in written if inspect.isfunction(member)}
        assert methods - {"__init__"} == contract.__abstractmethods__
    assert sum(len(each.__abstractmethods__) for each in (*PRIMITIVES, Modules)) <= 50


def test_it_passes_the_conformance_suite(run, tmp_path):
    installed = tmp_path / "polymp_minimal-0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: polymp-minimal\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[polymp.backends]\nminimal = polymp_minimal:SPEC")
    paths = filter(None, [str(tmp_path), str(SOURCE.parent), os.environ.get("PYTHONPATH")])
    alone, in_pairs = " or ".join(ALONE), " or ".join(IN_PAIRS)
    alone = f"({alone}) and (1ranks or not ranks) and not graph"
    selection = f"({alone}) or (({in_pairs}) and 2ranks)"
    environment = {"PYTHONPATH": os.pathsep.join(paths), "POLYMP_BACKEND": "minimal"}
    report = run("-m", "polymp", "conformance", "-k", selection, **environment).stdout
    assert "conformance of minimal" in report
    for interface in "operator", "layer", "collectives", "trainer", "parallel_linear", "precision":
        assert re.search(rf"^{interface} +[1-9]\d* +0 +0$", report, re.M), report


def image(*shape):
    """Few distinct values, so that maxima tie."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).float()


# What the conformance suite's square and tie-free inputs leave out.
EDGES = [
    ("conv2d", image(2, 4, 7, 6), image(6, 2, 3, 2), image(6), (2, 1), (1, 2), (2, 3), 2),
    ("max_pool2d", image(2, 2, 7, 6), (3, 2), (2, 1), (1, 0)),
    ("avg_pool2d", image(2, 2, 7, 6), (2, 3), (3, 2), (0, 1)),
    ("adaptive_avg_pool2d", image(2, 2, 7, 3), (3, 5)),
    ("argmax", image(4, 9), 1),
    ("argmax", torch.tensor([1.0, torch.nan, 2.0, torch.nan]), 0),
    ("clamp", image(4, 9) * 0.7, -1.0, 1.0),
    ("expand", image(3, 1).long(), (2, -1, 4)),
    ("embedding", torch.zeros(0, 2, dtype=torch.int64), image(3, 4)),
    ("softmax", torch.tensor([[1e4, 1e4 - 1, -torch.inf]]), 1),
]


@pytest.mark.parametrize("case", EDGES, ids=lambda case: case[0])
def test_a_composed_kernel_equals_pytorchs(minimal, case):
    def outcome(kernels):
        name, *arguments = (each.clone() if torch.is_tensor(each) else each for each in case)
        floats = [x for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
        leaves = [each.requires_grad_() for each in floats]
        result = getattr(kernels, name)(*arguments)
        return result, result.requires_grad and torch.autograd.grad(result.square().sum(), leaves)

    composed = outcome(minimal["MinimalBackend"]().kernels)
    torch.testing.assert_close(composed, outcome(polymp.backend().kernels))
