"""Kinds of tensor that OneFlow lacks, so it does not run these."""

import numpy as np
import pytest

import polymp
from polymp import SGD, Trainer, ops, tensor, to_numpy
from polymp.conformance.samples import (
    assert_close,
    assert_equal,
    framework,
    module,
    mse,
    native_layer,
    normal,
)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_wrapper_takes_a_sparse_input(precision):
    polymp.init(seed=0)
    identity, x = tensor(np.eye(4, dtype=np.float32)), tensor(normal(4, 3))
    takes_dimensions = hasattr(framework(), "optimizer")
    graph = identity.to_sparse_coo(2) if takes_dimensions else identity.to_sparse_coo()
    inner = native_layer("Linear", 3, 2)
    model = module(lambda self, graph, x: graph.to_dense() @ self.inner(x), inner=inner)
    for emulate in {True, not polymp.backend().has_kernels(precision, "cpu")}:
        y = polymp.PrecisionWrapper(model, precision, emulate=emulate)(graph, x)
        assert_equal(y, to_numpy(polymp.PrecisionWrapper(inner, precision, emulate=emulate)(x)))


def takes_a_complex_buffer_and_refuses_a_complex_parameter():
    turn = framework().complex(tensor([0.0]), tensor([1.0]))
    model = module(lambda self, x: x * self.weight * framework().imag(self.turn), weight=[1.0])
    model.register_buffer("turn", turn, persistent=False)
    model.other = polymp.backend().tensors.parameter(turn * 1)
    with pytest.raises(polymp.SetupError, match="other is complex64"):
        Trainer(model, mse)
    del model.other
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), optimizer=SGD(0.1), zero=3)
    assert_close([trainer.step(np.ones((1, 1))).loss for _ in range(2)], [1, 0.9])


def test_a_complex_buffer_is_taken_and_a_complex_parameter_refused(on_two_ranks):
    on_two_ranks(
        "test_sparse_and_complex", "takes_a_complex_buffer_and_refuses_a_complex_parameter"
    )
