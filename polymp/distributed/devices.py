"""Choosing the device that a rank computes on."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from polymp.distributed import environment
from polymp.errors import SetupError
from polymp.registry import backend


def choose_device(
    device: str | None,
    cards: int,
    local_rank: int,
    local_ranks: int,
    can_share: bool,
    assigned: int | None = None,
) -> str:
    """Return "cpu" or "cuda:N" for one of the `local_ranks` ranks of a node with `cards` cards.

    A device that the user named is never replaced by another. With none named and too few cards,
    the ranks share the cards if the backend can do that, and otherwise all of them use the CPU.
    A card that the launcher has `assigned` to this rank takes the place of the local rank's.
    """
    if device == "cpu":
        return "cpu"
    if device is None and not cards:
        return "cpu"
    if device is None and assigned is None:
        if can_share:
            return f"cuda:{local_rank % cards}"
        if cards < local_ranks:
            return "cpu"
    index = int(str(device).partition(":")[2] or (local_rank if assigned is None else assigned))
    if index >= cards:
        raise SetupError(
            f"This rank needs CUDA device {index}, but the framework sees {cards}. "
            'Start fewer ranks, or use the device "cpu".'
        )
    return f"cuda:{index}"


def why_unusable(
    device: str | None, chosen: str, node_cards: range, problem: Callable[[int], str | None]
) -> str | None:
    """Return why a rank must leave its `chosen` card for the CPU, or raise if the user named it.

    By default the ranks of a node leave together, so a problem with any of their cards counts.
    """
    own = int(chosen.partition(":")[2])
    for index in [own, *node_cards] if device is None else [own]:
        if reason := problem(index):
            if device is None:
                return f"CUDA device {index} cannot be used. {reason}"
            raise SetupError(
                f"device is {device!r}, but CUDA device {index} cannot be used. {reason} Use the "
                'device "cpu", or another backend.'
            )
    return None


def resolve_device(device: str | None) -> str:
    """Return this rank's device, and warn once on a node whose cards go unused."""
    if device == "cpu":
        return "cpu"
    runtime = backend().runtime
    cards = runtime.cuda_devices()
    local_rank, local_ranks = environment.local_rank(), environment.local_world_size()
    assigned = runtime.assigned_card() if cards else None
    chosen = choose_device(device, cards, local_rank, local_ranks, runtime.can_share_card, assigned)
    if chosen != "cpu":
        node_cards = range(min(cards, local_ranks) if assigned is None else 0)
        if reason := why_unusable(device, chosen, node_cards, runtime.card_problem):
            if local_rank == 0:
                warnings.warn(f"{reason} The run uses the CPU instead.", stacklevel=1)
            return "cpu"
    if cards and chosen == "cpu" and local_rank == 0:
        warnings.warn(
            f"This machine has more ranks ({local_ranks}) than cards ({cards}), and ranks cannot "
            f"share a card on {backend().name}, so they run on the CPU. To use the cards, start "
            f"the ranks with --nproc {cards}.",
            stacklevel=1,
        )
    return chosen
