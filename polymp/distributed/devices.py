"""Choosing the device that a rank computes on."""

from __future__ import annotations

import warnings

from polymp.distributed import environment
from polymp.errors import SetupError
from polymp.registry import backend


def choose_device(
    device: str | None, cards: int, local_rank: int, local_ranks: int, can_share: bool
) -> str:
    """Return "cpu" or "cuda:N" for one of the `local_ranks` ranks of a node with `cards` cards.

    A device that the user named is never replaced by another. With none named and too few cards,
    the ranks share the cards if the backend can do that, and otherwise all of them use the CPU.
    """
    if device == "cpu":
        return "cpu"
    if device is None:
        if cards and can_share:
            return f"cuda:{local_rank % cards}"
        if not cards or cards < local_ranks:
            return "cpu"
    index = int(str(device).partition(":")[2] or local_rank)
    if index >= cards:
        raise SetupError(
            f"This rank needs CUDA device {index}, but the framework sees {cards}. "
            'Start fewer ranks, or use the device "cpu".'
        )
    return f"cuda:{index}"


def resolve_device(device: str | None) -> str:
    """Return this rank's device, and warn once on a node whose cards go unused."""
    if device == "cpu":
        return "cpu"
    runtime = backend().runtime
    cards = runtime.cuda_devices()
    local_rank, local_ranks = environment.local_rank(), environment.local_world_size()
    chosen = choose_device(device, cards, local_rank, local_ranks, runtime.can_share_card)
    if cards and chosen == "cpu" and local_rank == 0:
        warnings.warn(
            f"This machine has more ranks ({local_ranks}) than cards ({cards}), and ranks cannot "
            f"share a card on {backend().name}, so they run on the CPU. To use the cards, start "
            f"the ranks with --nproc {cards}.",
            stacklevel=1,
        )
    return chosen
