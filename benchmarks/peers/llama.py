"""A Llama as a user of each framework would write it, from that framework's own layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from peers import Work


@dataclass(frozen=True)
class Dialect:
    """What differs between the frameworks."""

    framework: Any
    module: Any
    module_list: Any
    linear: Callable[[int, int], Any]
    norm: Callable[[int, float], Any]
    tensor: Callable[[Any], Any]
    attention: Callable[[Any, Any, Any], Any]
    """Causal, over `[batch, length, heads, width]`."""


def plain_llama(dialect: Dialect, work: Work) -> Any:
    """It takes tokens and targets, and returns the loss. Its weights are still to be loaded."""
    config, framework, functional = work.config, dialect.framework, dialect.framework.nn.functional
    width, inner, half = config.hidden_size, config.intermediate_size, config.head_width // 2
    keys = config.key_value_heads * config.head_width
    angles = np.outer(np.arange(work.length), np.tile(config.rotary_frequencies(), 2))
    angles = angles.astype(np.float32)[None, :, None]

    class Attention(dialect.module):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
                dialect.linear(width, outputs) for outputs in (width, keys, keys, width)
            )

        def forward(self, x: Any, cos: Any, sin: Any) -> Any:
            query, key, value = (
                layer(x).reshape([*x.shape[:2], -1, config.head_width])
                for layer in (self.q_proj, self.k_proj, self.v_proj)
            )
            query, key = (
                each * cos + framework.concat([-each[..., half:], each[..., :half]], 3) * sin
                for each in (query, key)
            )
            return self.o_proj(dialect.attention(query, key, value).flatten(2))

    class MLP(dialect.module):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.gate_proj, self.up_proj = (dialect.linear(width, inner) for _ in range(2))
            self.down_proj = dialect.linear(inner, width)

        def forward(self, x: Any) -> Any:
            return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))

    class Block(dialect.module):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.input_layernorm = dialect.norm(width, config.rms_norm_eps)
            self.self_attn = Attention()
            self.post_attention_layernorm = dialect.norm(width, config.rms_norm_eps)
            self.mlp = MLP()

        def forward(self, x: Any, cos: Any, sin: Any) -> Any:
            x = x + self.self_attn(self.input_layernorm(x), cos, sin)
            return x + self.mlp(self.post_attention_layernorm(x))

    class Llama(dialect.module):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.embed_tokens = framework.nn.Embedding(config.vocab_size, width)
            self.layers = dialect.module_list([Block() for _ in range(config.num_hidden_layers)])
            self.norm = dialect.norm(width, config.rms_norm_eps)
            self.lm_head = dialect.linear(width, config.vocab_size)
            if config.tie_word_embeddings:
                self.lm_head.weight = self.embed_tokens.weight
            self.cos, self.sin = dialect.tensor(np.cos(angles)), dialect.tensor(np.sin(angles))

        def forward(self, tokens: Any, targets: Any) -> Any:
            x = self.embed_tokens(tokens)
            for layer in self.layers:
                x = layer(x, self.cos, self.sin)
            return self.loss(x, targets)

        def loss(self, x: Any, targets: Any) -> Any:
            logits = self.lm_head(self.norm(x))
            return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return Llama()


def weights_of(work: Work) -> dict[str, Any]:
    return {name.removeprefix("model."): values for name, values in work.weights.items()}
