"""Translating between Paddle's environment variables and those of other launchers."""

from __future__ import annotations

import os

from polymp.distributed import environment, listening, network
from polymp.distributed.schedulers import whole_number
from polymp_paddle import SPEC, rank_environment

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
    """Set Paddle's variables for one of several ranks, and confine its servers."""
    if environment.world_size() == 1:
        return
    if "PADDLE_TRAINERS_NUM" not in os.environ:
        _translate_variables()
    first_endpoint = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    os.environ.setdefault("PADDLE_MASTER", first_endpoint)
    host, _, port = environment.required("PADDLE_MASTER").rpartition(":")
    host = listening.confine(SPEC, host, "Node 0's address")
    network.require_ipv4(host, "Paddle")
    os.environ["PADDLE_MASTER"] = f"{host}:{port}"


def wait_for_rank_zero() -> None:
    """Paddle sleeps for 3 s if it finds no server."""
    if environment.rank():
        host, _, port = os.environ["PADDLE_MASTER"].rpartition(":")
        network.wait_for_rank_zero(host, int(port))


def _translate_variables() -> None:
    for name in ("RANK", "MASTER_ADDR"):
        environment.required(name)
    rank, host, port = environment.rank(), os.environ["MASTER_ADDR"], environment.master_port()
    setting = "MASTER_PORT"
    if environment.is_master_port_torchruns():  # Paddle cannot talk to its store
        setting = "POLYMP_PADDLE_PORT"
        attempt = [os.environ.get(f"TORCHELASTIC_{name}") for name in ("RUN_ID", "RESTART_COUNT")]
        is_named = setting in os.environ
        port = (
            environment.master_port(setting) if is_named else network.port_for(f"{port} {attempt}")
        )
    if rank == 0:
        network.check_free(port, f"Set {setting} to a free one.")
    os.environ.update(rank_environment(rank, environment.world_size(), host, port))
