"""A Llama's sizes, under the names of Hugging Face's `config.json`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymp.errors import SetupError, check_choice, check_integer, check_number
from polymp.interfaces.types import Array
from polymp.models import rotary
from polymp.models.families import family_of
from polymp.native.splits import check_divisible

# Settings that change what the model computes, with the values that are implemented.
_IMPLEMENTED = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
    "auto_map": (None,),
}
_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class LlamaConfig:
    """The sizes and settings of a Llama, under the names of Hugging Face's `config.json`.

    Mistral, Qwen2 and Qwen3 are Llamas too, with another `model_type`.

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
        model_type: The family: "llama", "mistral", "qwen2" or "qwen3".
        sliding_window: How many tokens a query sees, its own included; by default all before it.
        max_window_layers: How many of the first layers see all tokens nonetheless.
        layer_types: In place of that, "full_attention" or "sliding_attention" for each layer.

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
    model_type: str = "llama"
    sliding_window: int | None = None
    max_window_layers: int = 0
    layer_types: Sequence[str] | None = None

    def __post_init__(self) -> None:
        least = {"pad_token_id": -1, "max_window_layers": 0}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "int" or (field.type == "int | None" and value is not None):
                check_integer(field.name, value, least.get(field.name, 1))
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
        rotary.check(self.rope_theta, self.rope_scaling)
        self._check_family()

    @staticmethod
    def tiny() -> LlamaConfig:
        """Return the config of a byte-level Llama that trains in seconds.

        It can be split over 2 or 4 tensor ranks.
        """
        return LlamaConfig(256, 128, 384, 2, 8, num_key_value_heads=4)

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> LlamaConfig:
        """Make a config from the contents of a `config.json`, read as transformers reads it.

        Args:
            settings: The parsed file. Keys that polymp does not know are ignored.

        Raises:
            SetupError: A size is missing, a value is invalid, or the file asks for a feature that
                is not implemented, such as quantization. The message names the key.

        Example:
            >>> from polymp.models import LlamaConfig
            >>> settings = LlamaConfig.tiny().to_dict({})
            >>> LlamaConfig.from_dict({**settings, "num_hidden_layers": 6}).num_hidden_layers
            6
        """
        family = family_of(settings.get("model_type", "llama"))
        merged = {**family.defaults, **settings, **rotary.settings_in(settings)}
        merged = {name: value for name, value in merged.items() if name not in family.ignores}
        if family.window_switch and not merged.get(family.window_switch):
            merged["sliding_window"] = None
        for name, allowed in _IMPLEMENTED.items():
            if merged.get(name, allowed[0]) not in allowed:
                raise SetupError(
                    f"The config sets {name} to {merged[name]!r}; polymp implements only "
                    f"{list(allowed)}."
                )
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
        family = family_of(self.model_type)
        kind = {"architectures": [family.architecture], "model_type": self.model_type}
        own = {name: value for name, value in vars(self).items() if value is not None}
        if not self.max_window_layers:
            del own["max_window_layers"]
        if self.rope_scaling and "rope_theta" in self.rope_scaling:  # where it would win
            own["rope_scaling"] = {**self.rope_scaling, "rope_theta": self.rope_theta}
        # Left out, these would take the family's defaults.
        filled = {"num_key_value_heads": self.key_value_heads, "head_dim": self.head_width}
        own |= {name: filled.get(name, getattr(self, name)) for name in family.defaults}
        if family.window_switch:
            own[family.window_switch] = self.sliding_window is not None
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
        return rotary.frequencies(self.head_width, self.rope_theta, self.rope_scaling)

    def _check_family(self) -> None:
        for name in family_of(self.model_type).ignores:
            if getattr(self, name):
                raise SetupError(f"{name} is set, but a {self.model_type} model has no such thing.")
        if self.model_type == "llama" and self.sliding_window is not None:
            raise SetupError(
                f"sliding_window is {self.sliding_window}, but a llama model has none. A Llama "
                'with a window has the model_type "mistral".'
            )
        kinds, count = self.layer_types, self.num_hidden_layers
        if kinds is not None and not (
            isinstance(kinds, Sequence)
            and len(kinds) == count
            and all(kind in ("full_attention", _SLIDING) for kind in kinds)
        ):
            raise SetupError(
                f'layer_types is {kinds!r}; it must say "full_attention" or "{_SLIDING}" for each '
                f"of the {count} layers."
            )


def window_of(config: LlamaConfig, layer: int) -> int | None:
    """Return how many tokens a query of that layer sees, its own included; None for all."""
    if config.layer_types is None:
        return config.sliding_window if layer >= config.max_window_layers else None
    return config.sliding_window if config.layer_types[layer] == _SLIDING else None


def differences(first: LlamaConfig, second: LlamaConfig) -> list[str]:
    """Describe the settings that make two models compute other things from the same weights."""
    ours, theirs = _meaning(first), _meaning(second)
    found = [f"{k} {ours[k]}, not {theirs[k]}" for k in ours if ours[k] != theirs[k]]
    is_rotated_alike = np.array_equal(first.rotary_frequencies(), second.rotary_frequencies())
    return found or ([] if is_rotated_alike else ["another rope_scaling"])


def _meaning(config: LlamaConfig) -> dict[str, Any]:
    plain = (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "rms_norm_eps", "rope_theta", "tie_word_embeddings",
    )  # fmt: skip
    windows = {layer: window_of(config, layer) for layer in range(config.num_hidden_layers)}
    return {
        **{name: getattr(config, name) for name in plain},
        "num_key_value_heads": config.key_value_heads,
        "head_dim": config.head_width,
        "sliding_window": max(filter(None, windows.values()), default=None),
        "a window in the layers": [layer for layer, window in windows.items() if window],
    }
