"""Destroying graphs at points that all ranks agree on.

A compiled graph's destructor waits for the same destructor on every other rank. If Python's garbage
collector ran it, one rank could wait there while another waits for that rank in a collective.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator

import oneflow as flow

from polymp.distributed.messages import all_gather_json
from polymp.interfaces.collectives import Collectives
from polymp_oneflow import private

_held: list[tuple[weakref.ref[flow.nn.Graph], object]] = []
"""Each graph of this process in the order of compiling, with the part that has the destructor."""


def hold(graph: flow.nn.Graph) -> None:
    """Keep a graph's runtime until `destroy_unused` finds that no rank has the graph any more."""
    _held.append((weakref.ref(graph), private.runtime_of(graph)))


def destroy_unused(world: Collectives) -> None:
    """It is collective."""
    in_use_by_rank = all_gather_json([graph() is not None for graph, _ in _held], world)
    for index in reversed(range(len(_held))):
        if not any(in_use[index] for in_use in in_use_by_rank):
            del _held[index]


def destroy_all() -> None:
    """It is collective, and for the program's end: OneFlow aborts there if a runtime is left."""
    for reference, _ in _held:
        # Ranks differ in which graphs they still have, so those must not decide the order.
        if (graph := reference()) is not None:
            private.drop_runtime(graph)
    _held.clear()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Enclose a compile. Collecting any graph clears the list of variables that it works from."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
