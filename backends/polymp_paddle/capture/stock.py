"""Recognising the Paddle layers for which `polymp.nn` has a class of its own.

A batch norm is none of them: it keeps Paddle's statistics, and so its own class.
"""

from __future__ import annotations

from typing import Any

from paddle import nn

from polymp.porting.program import Layer
from polymp.porting.stock import stock_layer
from polymp_paddle.capture import private

_CONVOLUTIONS = {getattr(nn, f"Conv{dims}D"): f"Conv{dims}d" for dims in (1, 2, 3)}


def stock_form(layer: Any) -> Layer | None:
    kind, own = type(layer), dict(layer.named_parameters())
    if (
        layer.buffers()
        or own.keys() - {"weight", "bias"}
        or any(0 in x.shape for x in own.values())
    ):
        return None
    settings = private.settings_of(layer) | {"bias": "bias" in own}
    if kind is nn.Dropout and (layer.axis, layer.mode) == (None, "upscale_in_train"):
        return stock_layer("Dropout", p=float(layer.p))
    if "weight" not in own:
        return None
    sizes = list(layer.weight.shape)
    if kind is nn.Linear:
        return stock_layer(
            "Linear", **settings | {"in_features": sizes[0], "out_features": sizes[1]}
        )
    if kind is nn.Embedding and {settings.get(key) for key in ("padding_idx", "max_norm")} == {
        None
    }:
        counts = {"num_embeddings": sizes[0], "embedding_dim": sizes[1]}
        return (
            None
            if settings.get("scale_grad_by_freq")
            else stock_layer("Embedding", **settings | counts)
        )
    if kind is nn.LayerNorm:
        return stock_layer(
            "LayerNorm", **settings, eps=settings["epsilon"], elementwise_affine=True
        )
    is_channels_first = str(settings.get("data_format")).startswith("NC")
    if kind is nn.GroupNorm and is_channels_first and "bias" in own:
        return stock_layer("GroupNorm", **settings | {"eps": settings["epsilon"], "affine": True})
    if kind in _CONVOLUTIONS and is_channels_first and settings["padding_mode"] == "zeros":
        padding, dims = settings["padding"], len(sizes) - 2
        padding = [padding] * dims if isinstance(padding, int) else padding
        if len(padding) == dims and all(type(each) is int for each in padding):
            channels = {"out_channels": sizes[0], "in_channels": sizes[1] * settings["groups"]}
            geometry = {"padding": padding, "kernel_size": sizes[2:]}
            return stock_layer(_CONVOLUTIONS[kind], **settings | channels | geometry)
    return None
