"""A CUDA kernel for every operator: it checks the rules, and computes on the host."""

import contextlib
import functools
import threading
import warnings

import torch

from simulated_card import kernels, rules, state

aten, alias_on, HOST = torch.ops.aten, torch.ops.card.alias_on.default, torch.device("cpu")
generator = torch.Generator()
"""The card's own, apart from the host's."""
_drawing = threading.Lock()
_library = torch.library.Library("aten", "IMPL")
_IN_CPP = {"empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold"}
_IN_CPP |= {"resize_", "set_"}
# Their one kernel for all devices looks at the device, and finds no code for CUDA.
_FOR_ALL_DEVICES = {"copy_", "convolution", "convolution_backward", "native_group_norm"}


def mapped(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([mapped(function, each) for each in value])
    return function(value)


def on_host(tensor):
    return alias_on(tensor, HOST) if tensor.is_cuda else tensor


@contextlib.contextmanager
def below_autograd():
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C._DisableTorchDispatch(),
    ):
        yield


def drawing_on_card(compute, *args, **kwargs):
    with _drawing, torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        result = compute(*args, **kwargs)
        generator.set_state(torch.get_rng_state())
    return result


def numbers_as_tensors(operator, args):
    """PyTorch hands a Python kernel numbers for wrapped scalars, which few operators take back."""
    return [
        torch.tensor(x, dtype=torch.result_type(*args[:2]))
        if isinstance(x, (int, float)) and isinstance(formal.type, torch.TensorType)
        else x
        for x, formal in zip(args, operator._schema.arguments, strict=False)
    ]


def launch(operator, name, compute, /, *args, **kwargs):
    given, tensors, cards = {}, [], []

    def to_host(value):
        if isinstance(value, torch.device):
            cards.append(value if value.index is not None else torch.empty(0, device=value).device)
            return HOST
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        if value.is_cuda:
            cards.append(value.device)
        alias = on_host(value)
        given[id(alias)] = value, alias
        return alias

    def to_card(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)][0] if id(value) in given else alias_on(value, cards[0])

    if torch.Tag.nondeterministic_seeded in operator.tags:
        compute = functools.partial(drawing_on_card, compute)
    with below_autograd():
        operands = mapped(to_host, args)
        options = {key: mapped(to_host, value) for key, value in kwargs.items()}
        rules.check(name, args, tensors)
        state.calls[name] += 1
        if not torch._C._should_allow_numbers_as_tensors(name):
            operands = numbers_as_tensors(operator, operands)
        result = compute(*operands, **options)
        if operator._schema.is_mutable:  # it may have given an output other memory or sizes
            for tensor, alias in given.values():
                if tensor.is_cuda and (tensor.is_sparse or _form(tensor) != _form(alias)):
                    tensor.data = alias_on(alias, tensor.device)
        if state.capture:
            state.capture.record(functools.partial(compute, *operands, **options), result)
        return mapped(to_card, result)


def _form(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, overload = full_name.partition("::")
            name, _, variant = overload.partition(".")
            if space != "aten" or name in _IN_CPP or name in kernels.COMPOSED:
                continue
            keys = [f"{k}CUDA" for k in ("", "Sparse") if has_kernel(full_name, f"{k}CPU")]
            if overload in _FOR_ALL_DEVICES | kernels.STAND_INS.keys() or has_kernel(
                full_name, "CUDA"
            ):
                keys = {*keys, "CUDA"}
            for key in keys:
                operator = getattr(getattr(aten, name), variant or "default")
                compute = kernels.STAND_INS.get(overload, operator)
                _library.impl(operator, functools.partial(launch, operator, name, compute), key)
        for name, function in kernels.COMPOSED.items():
            _library.impl(name, function, "AutogradCUDA")
            _library.impl(name, function, "CUDA")
