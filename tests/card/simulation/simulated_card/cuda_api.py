"""`torch.cuda`, with its graphs, and `torch.compile` without Triton."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

from simulated_card import CARDS, device, rules, state
from simulated_card.dispatch import below_autograd, generator


class Graph:
    """Repeats the recorded kernels on the same memory, and runs none of the caller's Python.

    Unlike CUDA's capture, the recording also runs the kernels.
    """

    def __init__(self):
        self.kernels, self.is_void, self.replays = [], False, 0

    def record(self, kernel, result):
        self.kernels.append((kernel, tree_leaves(result)))

    def replay(self):
        self.replays += 1
        with below_autograd():
            for kernel, outputs in self.kernels:
                for output, new in zip(outputs, tree_leaves(kernel()), strict=True):
                    if isinstance(output, torch.Tensor) and output is not new:
                        output.copy_(new)


@contextlib.contextmanager
def capturing(graph, **_):
    state.capture = graph
    try:
        yield
    finally:
        state.capture = None
        rules.require(
            not graph.is_void, "CUDA error: operation failed due to a previous error during capture"
        )


class Stream:
    def wait_stream(self, stream):
        pass

    def record_event(self):
        return SimpleNamespace(query=lambda: True)


def index_of(card):
    index = card if isinstance(card, int) or card is None else torch.device(card).index
    return device.library.current_card() if index is None else index


def exchange_device(index):
    before = device.library.current_card()
    device.library.select_card(before if index < 0 else index)
    return before


def properties(card=None):
    major, minor = state.capability
    sizes = {"total_memory": 80 << 30, "multi_processor_count": 132, "warp_size": 32}
    names = {"name": "Simulated card", "gcnArchName": "", "uuid": index_of(card)}
    return SimpleNamespace(major=major, minor=minor, **sizes, **names)


def outside_captures(function):
    def call(*args):
        rules.require(not state.capture, "Cannot access the generator during CUDA graph capture")
        return function(*args)

    return call


def copied(storage, *, device, non_blocking=False):
    """The CPU build cannot make a card's storage by itself."""
    values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return values.to(device, copy=True).untyped_storage()


def traced_only(compile, function, options=None, **settings):
    """Inductor's tracing, decompositions and partitioner, and then the traced operators."""
    return compile(function, backend="aot_eager_decomp_partition", **settings)


def install():
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: CARDS,
        current_device=lambda: index_of(None),
        set_device=lambda card: device.library.select_card(index_of(card)),
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),
        get_device_properties=properties,
        get_device_capability=lambda card=None: state.capability,
        is_bf16_supported=lambda including_emulation=True: True,
        manual_seed=outside_captures(generator.manual_seed),
        manual_seed_all=outside_captures(generator.manual_seed),
        get_rng_state=outside_captures(lambda card=None: generator.get_state()),
        set_rng_state=outside_captures(lambda new, card=None: generator.set_state(new)),
        synchronize=lambda card=None: rules.wait(),
        get_sync_debug_mode=lambda: state.forbids_waits,
        set_sync_debug_mode=lambda mode: setattr(state, "forbids_waits", mode in ("error", True)),
        Stream=Stream,
        current_stream=lambda card=None: Stream(),
        stream=lambda stream: contextlib.nullcontext(),
        CUDAGraph=Graph,
        graph=capturing,
        is_current_stream_capturing=lambda: state.capture is not None,
    )
    torch.UntypedStorage.to = copied
    torch.UntypedStorage.clone = lambda storage: copied(storage, device=storage.device)
    torch.compile = functools.partial(traced_only, torch.compile)
