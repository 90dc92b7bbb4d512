"""The families of models that are a Llama with small changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from polymp.errors import SetupError


@dataclass(frozen=True)
class Family:
    """How one `model_type` differs from Llama, as transformers implements it."""

    architecture: str
    """The class that transformers loads it as."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a key that `config.json` leaves out means, where that is not Llama's default."""
    ignores: tuple[str, ...] = ()
    """Settings that the family does not have, whatever its `config.json` says."""
    window_switch: str | None = None
    """A key that must be true for `sliding_window` to apply."""
    query_key_value_bias: bool = False
    """Whether those three projections have biases, though the attention's output has none."""
    query_key_norm: bool = False
    """Whether each head's queries and keys are RMS-normalised before they are rotated."""


_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family(
        "MistralForCausalLM",
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
        ignores=("attention_bias", "mlp_bias", "max_window_layers"),
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        defaults=_QWEN,
        ignores=("attention_bias", "mlp_bias"),
        window_switch="use_sliding_window",
        query_key_value_bias=True,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        defaults={**_QWEN, "head_dim": 128},
        ignores=("mlp_bias",),
        window_switch="use_sliding_window",
        query_key_norm=True,
    ),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SetupError(
            f"The config's model_type is {model_type!r}, but polymp's own models are "
            f"{', '.join(FAMILIES)}. `polymp port` brings any other to every backend; "
            "then give its folder as the model."
        )
    return FAMILIES[model_type]
