"""Layers that run on every backend. Naming one imports the framework and fixes the backend."""

from typing import TYPE_CHECKING

from polymp.support.lazy import attribute_loader

if TYPE_CHECKING:
    from polymp.nn.attention import Attention
    from polymp.nn.containers import ModuleDict, ModuleList, Sequential
    from polymp.nn.dense import Conv1d, Conv2d, Embedding, Linear
    from polymp.nn.module import Module, Parameter
    from polymp.nn.norms import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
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
    "ColumnParallelLinear",
    "Conv1d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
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
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "apply_columns",
]
