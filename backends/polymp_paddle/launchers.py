"""Translating between Paddle's environment variables and those of other launchers."""

from __future__ import annotations

import os

from polymp.distributed import environment, network
from polymp.distributed.schedulers import whole_number
from polymp_paddle import rank_environment

SELECTED_CARDS = "FLAGS_selected_gpus"


def selected_card() -> int | None:
    """Return the card that Paddle's flag gives to this rank, if it gives one.

    Paddle's launcher sets the flag for each rank. A user may set it to a list for all of a node's.
    """
    words = filter(str.strip, os.environ.get(SELECTED_CARDS, "").split(","))
    cards = [whole_number(f"A card in {SELECTED_CARDS}", word) for word in words]
    if cards and "PADDLE_LOCAL_RANK" in os.environ:
        return cards[0]
    local_rank = environment.local_rank()
    is_enough = len(cards) >= max(environment.local_world_size(), local_rank + 1)
    return cards[local_rank] if is_enough else None


def describe_run() -> None:
    """Set Paddle's variables for one of several ranks, unless its launcher has done so."""
    if environment.world_size() == 1 or "PADDLE_TRAINERS_NUM" in os.environ:
        return
    for name in ("RANK", "MASTER_ADDR"):
        environment.required(name)
    rank, host, port = environment.rank(), os.environ["MASTER_ADDR"], environment.master_port()
    setting = "MASTER_PORT"
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun itself listens on the master port, with a store that Paddle cannot talk to.
        setting = "POLYMP_PADDLE_PORT"
        attempt = [os.environ.get(f"TORCHELASTIC_{name}") for name in ("RUN_ID", "RESTART_COUNT")]
        is_named = setting in os.environ
        port = (
            environment.master_port(setting) if is_named else network.port_for(f"{port} {attempt}")
        )
    if rank == 0:
        network.check_free(port, f"Set {setting} to a free one.")
    os.environ.update(rank_environment(rank, environment.world_size(), host, port))
