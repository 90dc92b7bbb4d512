"""A Llama's sizes, under the names of Hugging Face's `config.json`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymp.errors import SetupError, check_choice, check_integer, check_number
from polymp.interfaces.types import Array
from polymp.native.splits import check_divisible

_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}

# Settings that change what the model computes, with the values that are implemented.
_IMPLEMENTED = {
    "model_type": ("llama", "mistral"),
    "hidden_act": ("silu", "swish"),
    "sliding_window": (None,),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
    "auto_map": (None,),
}


@dataclass(frozen=True)
class LlamaConfig:
    """By default there are as many key-value heads as heads, which share out the hidden size."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "int" or (field.type == "int | None" and value is not None):
                check_integer(field.name, value, -1 if field.name == "pad_token_id" else 1)
            elif field.type == "float":
                check_number(field.name, value)
            elif field.type == "bool":
                check_choice(field.name, value, (False, True))
        if self.num_attention_heads % self.key_value_heads:
            raise SetupError(
                f"num_key_value_heads is {self.key_value_heads}, which does not divide the "
                f"{self.num_attention_heads} attention heads."
            )
        if self.head_width % 2 or not self.head_width:
            raise SetupError(f"Rotary positions need an even head width, not {self.head_width}.")
        check_number("rope_theta", self.rope_theta, bounds="()")
        if self._rope_type not in _ROPE_SETTINGS:
            raise _not_implemented("rope_scaling", self._rope_type, list(_ROPE_SETTINGS))
        for name in _ROPE_SETTINGS[self._rope_type]:
            check_number(f"rope_scaling's {name}", self._rope.get(name), bounds="()")

    @staticmethod
    def tiny() -> LlamaConfig:
        """A byte-level model that trains in seconds, and splits over 2 or 4 tensor ranks."""
        return LlamaConfig(256, 128, 384, 2, 8, num_key_value_heads=4)

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> LlamaConfig:
        """From a `config.json`. A feature that is not implemented is refused by name."""
        rope = settings.get("rope_parameters") or {}  # where transformers 5 keeps these
        if not isinstance(rope, Mapping):
            raise SetupError(f"rope_parameters is {rope!r}; it must be an object.")
        merged = {**settings, **rope, "rope_scaling": settings.get("rope_scaling") or rope or None}
        for name, allowed in _IMPLEMENTED.items():
            if merged.get(name, allowed[0]) not in allowed:
                raise _not_implemented(name, merged[name], list(allowed))
        fields = dataclasses.fields(LlamaConfig)
        needed = [field.name for field in fields if field.default is dataclasses.MISSING]
        if missing := [name for name in needed if merged.get(name) is None]:
            raise SetupError(f"The config lacks {', '.join(missing)}.")
        return LlamaConfig(**{f.name: merged[f.name] for f in fields if f.name in merged})

    def to_dict(self, original: Mapping[str, Any]) -> dict[str, Any]:
        """A `config.json`. The one that it was read from is complete already."""
        kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        own = {name: value for name, value in vars(self).items() if value is not None}
        return {**kind, **(original or own)}

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def check_tensor_parallel(self, ranks: int) -> None:
        sizes = {
            "heads": self.num_attention_heads,
            "key-value heads in self_attn": self.key_value_heads,
            "intermediate features in mlp": self.intermediate_size,
        }
        check_divisible("The Llama", sizes, ranks)

    def check_pipeline(self, stages: int) -> None:
        if stages > self.num_hidden_layers:
            raise SetupError(f"pp is {stages}, but the Llama has {self.num_hidden_layers} layers.")

    def rotary_frequencies(self) -> Array:
        exponents = np.arange(0, self.head_width, 2) / self.head_width
        frequencies: Array = float(self.rope_theta) ** -exponents
        if self._rope_type == "linear":
            frequencies /= self._rope["factor"]
        elif self._rope_type == "llama3":
            factor, low, high, length = (self._rope[name] for name in _ROPE_SETTINGS["llama3"])
            # Waves that turn often within the original length stay; slow ones are stretched.
            kept = np.clip((length * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
            frequencies *= kept + (1 - kept) / factor
        return frequencies.astype(np.float32)

    @property
    def _rope(self) -> Mapping[str, Any]:
        if not isinstance(self.rope_scaling or {}, Mapping):
            raise SetupError(f"rope_scaling is {self.rope_scaling!r}; it must be an object.")
        return self.rope_scaling or {}

    @property
    def _rope_type(self) -> str:
        return str(self._rope.get("rope_type", self._rope.get("type", "default")))


def _not_implemented(name: str, value: object, allowed: list[Any]) -> SetupError:
    return SetupError(f"The config sets {name} to {value!r}; polymp implements only {allowed}.")
