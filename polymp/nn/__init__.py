"""Layers that run on every backend. Naming one imports the framework and fixes the backend."""

from typing import TYPE_CHECKING

from polymp.support.lazy import attribute_loader

if TYPE_CHECKING:
    from polymp.nn.attention import Attention
    from polymp.nn.channel_norms import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm
    from polymp.nn.containers import ModuleDict, ModuleList, Sequential
    from polymp.nn.convolutions import (
        Conv1d,
        Conv2d,
        Conv3d,
        ConvTranspose1d,
        ConvTranspose2d,
        ConvTranspose3d,
    )
    from polymp.nn.dense import Embedding, Linear, TransposedLinear
    from polymp.nn.module import Module, Parameter
    from polymp.nn.norms import LayerNorm, RMSNorm
    from polymp.nn.parallel import (
        ColumnParallelLinear,
        FeedForward,
        RewardModelLinear,
        RowParallelLinear,
        ScaleColumnParallelLinear,
        apply_columns,
    )
    from polymp.nn.stateless import (
        GELU,
        AdaptiveAvgPool2d,
        AvgPool2d,
        CrossEntropyLoss,
        Dropout,
        Flatten,
        Identity,
        LeakyReLU,
        MaxPool2d,
        MSELoss,
        ReLU,
        Sigmoid,
        SiLU,
        Softmax,
        Tanh,
    )
    from polymp.nn.vocabulary import VocabParallelEmbedding, VocabParallelHead
else:
    __getattr__ = attribute_loader(__name__)

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "Attention",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "ColumnParallelLinear",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
    "GroupNorm",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "RewardModelLinear",
    "RowParallelLinear",
    "ScaleColumnParallelLinear",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "TransposedLinear",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "apply_columns",
]
