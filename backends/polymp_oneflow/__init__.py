"""polymp's OneFlow backend. This module describes it without importing OneFlow."""

import os

from polymp.interfaces.backend import BackendSpec
from polymp_oneflow.capabilities import capabilities


def _rank_environment(rank: int, world_size: int, host: str, port: int) -> dict[str, str]:
    return {"GLOG_minloglevel": os.environ.get("GLOG_minloglevel", "3")}  # noqa: SIM112


SPEC = BackendSpec(
    name="oneflow",
    framework="oneflow",
    implementation="polymp_oneflow.backend:OneFlowBackend",
    capabilities=capabilities,
    install_hint=(
        "OneFlow needs Python 3.10 on Linux x86-64. With that Python, in polymp's folder, "
        'run: pip install ".[oneflow]"'
    ),
    priority=3,
    server_libraries=("liboneflow*",),
    weight_format="polymp_oneflow.files:OneFlowFormat",
    graph_engine="polymp_oneflow.graph.engine:GraphEngine",
    rank_environment=_rank_environment,
    rank_zero_first=True,  # a rank that finds no server sleeps for 10 s
)
