"""Recognising the PyTorch layers for which `polymp.nn` has a class of its own."""

from __future__ import annotations

from typing import Any

import torch

from polymp.native.roles import is_conv1d
from polymp.porting.program import Layer
from polymp.porting.stock import STOCK_OPTIONS, stock_layer

_TENSORS = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}


def stock_form(layer: Any) -> Layer | None:
    """Return the stock layer that computes the same, unless this one has other tensors."""
    own = [*layer.named_parameters(), *layer.named_buffers()]
    if (
        any(key not in _TENSORS or x.numel() == 0 for key, x in own)
        or (options := _options(layer)) is None
    ):
        return None
    kind = "TransposedLinear" if is_conv1d(layer) else type(layer).__name__
    return stock_layer(kind, **options)


def _options(layer: Any) -> dict[str, Any] | None:
    kind, has_bias = type(layer).__name__, getattr(layer, "bias", None) is not None
    if is_conv1d(layer):
        inputs, outputs = layer.weight.shape
        return {"in_features": inputs, "out_features": outputs, "bias": has_bias}
    if kind not in STOCK_OPTIONS or type(layer) is not getattr(torch.nn, kind, None):
        return None
    options = vars(layer) | {"bias": has_bias}
    # Code that resizes a layer often replaces its weight and leaves these attributes behind.
    if kind == "Linear":
        options["out_features"], options["in_features"] = layer.weight.shape
    elif kind == "Embedding":
        options["num_embeddings"], options["embedding_dim"] = layer.weight.shape
        if layer.max_norm is not None or layer.scale_grad_by_freq:
            return None
    elif kind == "RMSNorm" and layer.eps is None:
        options["eps"] = torch.finfo(torch.float32).eps
    elif kind.startswith("BatchNorm") and layer.momentum is None:
        return None
    is_affine = getattr(layer, "affine", False)
    return None if is_affine and not has_bias else options
