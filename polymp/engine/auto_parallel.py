"""The settings of a graph's automatic parallelism."""

from __future__ import annotations

from dataclasses import dataclass

from polymp.errors import check_choice, check_number


@dataclass(frozen=True, kw_only=True)
class AutoParallel:
    """Lets OneFlow's graph search for the layout of each operator.

    Args:
        ignore_user_sbp: Also override the layouts that parallel layers ask for.
        trunk_algorithm: Let side branches of the graph hide their waits behind its trunk.
        sbp_collector: Share one transfer between a tensor's consumers.
        computation_cost_ratio: The cost of computing, relative to that of transferring.
        wait_time: The fixed cost of one transfer.
    """

    ignore_user_sbp: bool = False
    trunk_algorithm: bool = True
    sbp_collector: bool = False
    computation_cost_ratio: float = 0.05
    wait_time: float = 1.65e4

    def __post_init__(self) -> None:
        for setting in ("ignore_user_sbp", "trunk_algorithm", "sbp_collector"):
            check_choice(setting, getattr(self, setting), (False, True))
        check_number("computation_cost_ratio", self.computation_cost_ratio)
        check_number("wait_time", self.wait_time)
