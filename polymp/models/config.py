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

_REQUIRED_ROPE_SETTINGS = {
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
    """The sizes and settings of a Llama, under the names of Hugging Face's `config.json`.

    Args:
        vocab_size: The number of tokens in the vocabulary.
        hidden_size: The width of the residual stream.
        intermediate_size: The width inside each feed-forward block.
        num_hidden_layers: The number of decoder layers.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of key and value heads, for grouped-query attention; by
            default as many as query heads.
        head_dim: The width of a head; `hidden_size // num_attention_heads` by default.
        rms_norm_eps: Added to the mean square in each RMS norm.
        rope_theta: The base of the rotary position frequencies.
        rope_scaling: How those frequencies are stretched for long inputs. Its "rope_type" may be
            "default", "linear" or "llama3", with that type's settings beside it.
        attention_bias: Whether the attention's four projections have biases.
        attention_dropout: The probability of zeroing an attention weight, in training mode.
        mlp_bias: Whether the feed-forward block's three projections have biases.
        tie_word_embeddings: Whether the output head shares the embedding's weight.
        pad_token_id: A row of the embedding that starts as zeros, and that lookups do not train.
        initializer_range: The standard deviation of the embedding's initial values. Linear layers
            start as `nn.Linear` does.

    Raises:
        SetupError: A setting has the wrong type or is out of range, the key-value heads do not
            divide the query heads, a head's width is odd, or `rope_scaling` is not implemented.

    Example:
        >>> from polymp.models import LlamaConfig
        >>> config = LlamaConfig(1000, 64, 256, num_hidden_layers=2, num_attention_heads=4)
        >>> config.key_value_heads, config.head_width
        (4, 16)
    """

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
        if self._rope_type not in _REQUIRED_ROPE_SETTINGS:
            raise _not_implemented("rope_scaling", self._rope_type, list(_REQUIRED_ROPE_SETTINGS))
        for name in _REQUIRED_ROPE_SETTINGS[self._rope_type]:
            check_number(f"rope_scaling's {name}", self._rope_settings.get(name), bounds="()")

    @staticmethod
    def tiny() -> LlamaConfig:
        """Return the config of a byte-level Llama that trains in seconds.

        It can be split over 2 or 4 tensor ranks.
        """
        return LlamaConfig(256, 128, 384, 2, 8, num_key_value_heads=4)

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> LlamaConfig:
        """Make a config from the contents of a Llama's or Mistral's `config.json`.

        Args:
            settings: The parsed file. Keys that polymp does not know are ignored.

        Raises:
            SetupError: A size is missing, a value is invalid, or the file asks for a feature that
                is not implemented, such as a sliding window. The message names the key.

        Example:
            >>> from polymp.models import LlamaConfig
            >>> settings = LlamaConfig.tiny().to_dict({})
            >>> LlamaConfig.from_dict({**settings, "num_hidden_layers": 6}).num_hidden_layers
            6
        """
        rope = settings.get("rope_parameters") or {}  # transformers 5 nests the rotary settings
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
        """Return the contents of a `config.json` for this model.

        Args:
            original: The `config.json` that this config was read from, or `{}` if there is none.
                It is complete already, so its settings are returned in place of this config's.
        """
        kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        own = {name: value for name, value in vars(self).items() if value is not None}
        return {**kind, **(original or own)}

    @property
    def key_value_heads(self) -> int:
        """The number of key and value heads, with the default filled in."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        """The width of one attention head, with the default filled in."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def check_tensor_parallel(self, ranks: int) -> None:
        """Refuse a number of tensor ranks that cannot share the heads and features equally."""
        sizes = {
            "heads": self.num_attention_heads,
            "key-value heads in self_attn": self.key_value_heads,
            "intermediate features in mlp": self.intermediate_size,
        }
        check_divisible("The Llama", sizes, ranks)

    def check_pipeline(self, stages: int) -> None:
        """Refuse more pipeline stages than there are decoder layers."""
        if stages > self.num_hidden_layers:
            raise SetupError(f"pp is {stages}, but the Llama has {self.num_hidden_layers} layers.")

    def rotary_frequencies(self) -> Array:
        """Return the angle per position, in radians, for each pair of a head's features."""
        exponents = np.arange(0, self.head_width, 2) / self.head_width
        frequencies: Array = float(self.rope_theta) ** -exponents
        if self._rope_type == "linear":
            frequencies /= self._rope_settings["factor"]
        elif self._rope_type == "llama3":
            factor, low, high, length = (
                self._rope_settings[name] for name in _REQUIRED_ROPE_SETTINGS["llama3"]
            )
            # High frequencies stay, low ones are divided by the factor, and those between blend.
            kept = np.clip((length * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
            frequencies *= kept + (1 - kept) / factor
        return frequencies.astype(np.float32)

    @property
    def _rope_settings(self) -> Mapping[str, Any]:
        if not isinstance(self.rope_scaling or {}, Mapping):
            raise SetupError(f"rope_scaling is {self.rope_scaling!r}; it must be an object.")
        return self.rope_scaling or {}

    @property
    def _rope_type(self) -> str:
        return str(self._rope_settings.get("rope_type", self._rope_settings.get("type", "default")))


def _not_implemented(name: str, value: object, allowed: list[Any]) -> SetupError:
    return SetupError(f"The config sets {name} to {value!r}; polymp implements only {allowed}.")
