"""What polymp is measured against: each framework's own tools, on a Llama that uses no polymp."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from polymp.interfaces.types import Array
from polymp.models.config import LlamaConfig

Step: TypeAlias = Callable[[dict[str, Array]], float]
"""Trains on this rank's batch, and returns its loss."""


@dataclass(frozen=True)
class Work:
    config: LlamaConfig
    weights: dict[str, Any]
    """Whole NumPy arrays, under Hugging Face's names."""
    length: int
    precision: str
    device: str
    ranks: int
    lr: float


LORA_RANK = 16
