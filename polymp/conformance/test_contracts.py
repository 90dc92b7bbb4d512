"""What the backend supplies, against the members and signatures in `polymp.interfaces`."""

import inspect

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor
from polymp.conformance.samples import assert_equal, mlp, normal
from polymp.interfaces import all_reduce, fp8, precision, tensor_parallel
from polymp.interfaces.autograd import Autograd
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.kernels import Kernels
from polymp.interfaces.modules import Modules
from polymp.interfaces.runtime import Runtime, Transport
from polymp.interfaces.tensors import Tensors
from polymp.numerics.fp8_recipe import inverse_of, scales_from

# Each attribute of a backend, with its contract.
PRIMITIVES = {
    "tensors": Tensors,
    "autograd": Autograd,
    "kernels": Kernels,
    "modules": Modules,
    "runtime": Runtime,
    "tensor_parallel": tensor_parallel.TensorParallel,
}


def assert_fits(supplied, contract, with_constructor=False):
    """Every member is there, and each method accepts every call that the contract's does."""
    for declared in contract.__mro__:
        if not declared.__module__.startswith("polymp."):
            continue
        members = {**dict.fromkeys(inspect.get_annotations(declared)), **vars(declared)}
        for name, member in members.items():
            if not name.startswith("_"):
                assert hasattr(supplied, name), f"{type(supplied).__name__} lacks {name}."
                if inspect.isfunction(member):
                    assert_accepts(getattr(supplied, name), member)
    if with_constructor:
        assert_accepts(supplied.__init__, constructor_of(contract))


def constructor_of(protocol):
    """Python 3.10 discards a protocol's `__init__`, so define the class again as a plain one."""
    namespace = {**vars(inspect.getmodule(protocol)), "Protocol": object}
    exec("from __future__ import annotations\n" + inspect.getsource(protocol), namespace)
    return namespace[protocol.__name__].__init__


def assert_accepts(method, declared):
    _, *wanted = inspect.signature(declared).parameters.values()
    signature = inspect.signature(method)
    problem = f"{declared.__qualname__} does not fit the backend's {signature}."
    positional = [each.name for each in wanted if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = {each.name: None for each in wanted if each.kind is each.KEYWORD_ONLY}
    required = [each.name for each in wanted if each.default is each.empty]
    try:
        signature.bind(*positional, **named)
        signature.bind(*(name for name in positional if name in required))
    except TypeError as error:
        pytest.fail(f"{problem} {error}")
    for each in wanted:
        if each.default is not each.empty and each.name in signature.parameters:
            assert signature.parameters[each.name].default == each.default, problem


@pytest.mark.parametrize("name", PRIMITIVES)
def test_capability_primitives_fit_their_contract(name):
    supplied = getattr(polymp.backend(), name)
    assert isinstance(supplied, PRIMITIVES[name])
    assert_fits(supplied, PRIMITIVES[name])


def test_capability_a_class_that_departs_from_its_contract_is_noticed():
    class NoArgument(polymp.ScalingState):
        def update(self):
            super().update()

    class OtherDefault(polymp.ScalingState):
        def update(self, skipped=True):
            super().update(skipped)

    for departing in NoArgument(), OtherDefault(), polymp.LossScaler():
        with pytest.raises((AssertionError, pytest.fail.Exception), match=r"does not fit|lacks"):
            assert_fits(departing, fp8.ScalingState)


@pytest.mark.ranks(2)
def test_collectives_fit_their_contract():
    assert_fits(polymp.current_mesh().world_group, Collectives)
    assert_fits(polymp.backend().runtime.connect([[0, 1]]), Transport)


def test_precision_wrapper_fits_its_contract():
    model = mlp()
    wrapped = polymp.PrecisionWrapper(model, "fp16")
    assert_fits(wrapped, precision.PrecisionWrapper, with_constructor=True)
    assert isinstance(wrapped, polymp.backend().modules.base)
    assert wrapped.module is model
    assert (wrapped.precision, wrapped.sync_buffers) == ("fp16", True)


def test_all_reduce_buffer_fits_its_contract():
    buffer = polymp.FusedAllReduceBuffer(mlp().parameters())
    assert_fits(buffer, all_reduce.FusedAllReduceBuffer, with_constructor=True)
    assert_fits(buffer.buckets[0], all_reduce.BucketInfo)


def test_scaling_state_and_kernels_fit_their_contracts():
    assert_fits(polymp.ScalingState(), fp8.ScalingState, with_constructor=True)
    assert_fits(polymp.FP8(), precision.Fp8Recipe)
    assert_fits(polymp.backend().fp8_kernels(polymp.current_mesh().device, True), fp8.Fp8Kernels)


def test_scaling_state_has_the_layout_that_checkpoints_rely_on():
    state = polymp.ScalingState()
    state.update()
    state.load_state_dict({})
    assert state.state_dict() == {}

    wrapped = polymp.PrecisionWrapper(mlp(), "fp8", fp8=polymp.FP8(window=3, layers="0"))
    state.register(wrapped)
    one = np.ones(1, "float32")
    fields = {"scale": one, "inverse_scale": one, "history": np.zeros(3, "float32")}
    fresh = {
        f"0/{role}/{field}": values
        for role in ("input", "weight", "weight_grad", "output_grad")
        for field, values in {**fields, "count": np.zeros(1, "int64")}.items()
    }
    assert_equal(state.state_dict(), fresh)
    assert all(each.dtype == fresh[key].dtype for key, each in state.state_dict().items())

    ops.sum(wrapped(tensor(normal(4, 5)))).backward()
    state.update()
    assert state.state_dict()["0/input/count"] == 1
    wrapped(tensor(normal(4, 5)))
    state.load_state_dict(fresh)
    state.update()
    assert_equal(state.state_dict(), fresh)


def test_scaling_divides_with_correct_rounding():
    """There are enough values to show a float32 division that is wrong once in a thousand."""
    values = np.float32(2 ** np.random.default_rng(0).uniform(-60, 60, 20000))
    amax = tensor(values)
    scales = scales_from(amax, fp8.E4M3, polymp.FP8(power_of_two=False), amax)
    assert_equal(scales, np.float32(448) / values)
    assert_equal(inverse_of(amax), np.float32(1) / values)


@pytest.mark.ranks(2)
def test_parallel_linear_takes_its_products_from_the_backend():
    polymp.init(tp=2)
    backend, calls = polymp.backend(), []
    supplied = backend.tensor_parallel

    class Listing:
        def __getattr__(self, name):
            def call(first, *others):
                calls.append((name, first))
                return getattr(supplied, name)(first, *others)

            return call

    column, row = nn.ColumnParallelLinear(5, 8), nn.RowParallelLinear(8, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(backend), "tensor_parallel", Listing())
        row(column(tensor(normal(4, 5))))
    products = [call for call in calls if call[0].endswith("_linear")]
    assert products == [("column_linear", column), ("row_linear", row)]
    for layer in column, row:
        assert_fits(layer, tensor_parallel.ParallelLinear)
