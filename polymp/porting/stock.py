"""The layers of `polymp.nn` and the functions of `polymp.ops` that a program may use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from polymp import ops
from polymp.porting.program import Group, Layer

_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups bias"
_BATCH_NORM = "num_features eps momentum affine track_running_stats"

_OPTIONS = {
    "Linear": "in_features out_features bias",
    "TransposedLinear": "in_features out_features bias",
    "Embedding": "num_embeddings embedding_dim padding_idx",
    "LayerNorm": "normalized_shape eps elementwise_affine bias",
    "RMSNorm": "normalized_shape eps elementwise_affine",
    "GroupNorm": "num_groups num_channels eps affine",
    "Dropout": "p",
    **{f"Conv{dims}d": f"{_CONVOLUTION} padding_mode" for dims in (1, 2, 3)},
    **{f"ConvTranspose{dims}d": f"{_CONVOLUTION} output_padding" for dims in (1, 2, 3)},
    **{f"BatchNorm{dims}d": _BATCH_NORM for dims in (1, 2, 3)},
}
STOCK_OPTIONS: Mapping[str, list[str]] = {kind: names.split() for kind, names in _OPTIONS.items()}
"""The options of each stock layer, all of which a program gives."""

SIZE_OPTIONS = frozenset(
    [
        "in_features",
        "out_features",
        "num_embeddings",
        "embedding_dim",
        "normalized_shape",
        "num_channels",
        "in_channels",
        "out_channels",
        "kernel_size",
        "num_features",
    ]
)
"""The options whose product, divided by any `groups`, is the size of the layer's weight."""

_COLLECTIVE = ("gather_sequence", "split_sequence", "vocab_parallel_cross_entropy")


def stock_layer(kind: str, /, **known: Any) -> Layer:
    """Return a stock layer, with the options that it needs from among the `known`."""
    options = ((key, known[key]) for key in STOCK_OPTIONS[kind])
    return Layer(
        kind,
        tuple(
            (k, Group("list", tuple(v)) if isinstance(v, (list, tuple)) else v) for k, v in options
        ),
    )


@functools.cache
def signature_of(function: str) -> inspect.Signature | None:
    """Return the signature of a function that a step may call, or None for any other name."""
    if function not in ops.__all__ or function in _COLLECTIVE:
        return None
    return inspect.signature(getattr(ops, function))
