"""polymp's Paddle backend. This module describes it without importing Paddle."""

import os

from polymp.interfaces.backend import BackendSpec
from polymp.interfaces.weights import LayerLayout
from polymp_paddle.capabilities import capabilities


def rank_environment(rank: int, world_size: int, host: str, port: int) -> dict[str, str]:
    return {
        "GLOG_minloglevel": os.environ.get("GLOG_minloglevel", "2"),  # noqa: SIM112
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(world_size),
        "PADDLE_MASTER": f"{host}:{port}",
        # Paddle only reads this as a name; it opens no port there.
        "PADDLE_CURRENT_ENDPOINT": f"{host}:{port + 1 + rank}",
    }


SPEC = BackendSpec(
    name="paddle",
    aliases=("paddlepaddle",),
    framework="paddle",
    implementation="polymp_paddle.backend:PaddleBackend",
    capabilities=capabilities,
    install_hint='In polymp\'s folder, run: pip install ".[paddle]", or install a GPU build.',
    priority=2,
    server_libraries=("libphi*", "libpaddle.so"),
    weight_format="polymp_paddle.files:PaddleFormat",
    tracer="polymp_paddle.capture.tracer:PaddleTracer",
    model_format="polymp_paddle.inference.format:InferenceFormat",
    layer_layouts={
        "linear": LayerLayout(transposed=["weight"]),
        "batch_norm": LayerLayout(
            {"running_mean": "_mean", "running_var": "_variance"}, absent=["num_batches_tracked"]
        ),
        "instance_norm": LayerLayout({"weight": "scale"}),
        "layer_norm": LayerLayout(flattened=dict.fromkeys(["weight", "bias"], "_normalized_shape")),
        "prelu": LayerLayout({"weight": "_weight"}),
        "attention": LayerLayout(
            transposed=["weight", "in_proj_weight", *(f"{role}_proj_weight" for role in "qkv")],
            in_sublayers=True,
        ),
        "recurrent": LayerLayout(in_sublayers=True),
    },
    habits=frozenset({"biased_running_variance", "momentum_of_the_old_value"}),
    rank_environment=rank_environment,
    launcher_variables={
        "RANK": "PADDLE_TRAINER_ID",
        "WORLD_SIZE": "PADDLE_TRAINERS_NUM",
        "LOCAL_RANK": "PADDLE_LOCAL_RANK",
        "LOCAL_WORLD_SIZE": "PADDLE_LOCAL_SIZE",
    },
)
