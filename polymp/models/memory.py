"""Refusing a model that cannot fit, before the system's out-of-memory killer does."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from polymp.errors import SetupError
from polymp.models.config import LlamaConfig
from polymp.models.ported import PortConfig
from polymp.ops.head_loss import CHUNK_ROWS
from polymp.support import cgroups

_LAYER_OBJECT_BYTES = 2**15  # for the Python objects of one decoder layer


@dataclass(frozen=True)
class Footprint:
    """A run's layout, from which a lower bound on its CPU memory follows. Real runs need more."""

    ranks_on_machine: int = 1
    dp: int = 1
    tp: int = 1
    pp: int = 1
    zero: int = 0
    trains: bool = False
    micro_batch_tokens: int = 0
    lora_rank: int | None = None
    state_bits: int = 32

    def check(self, config: LlamaConfig | PortConfig) -> None:
        """Raise `SetupError` if even the lower bound exceeds the machine's memory."""
        if (needed := self._bytes(config)) <= (present := _machine_memory()):
            return
        settings: dict[str, dict[str, Any]] = {
            "--zero 3": {"zero": 3},
            "--optimizer-bits 8": {"state_bits": 8},
            "--lora 16": {"lora_rank": self.lora_rank or 16},
        }
        bounds = {flag: replace(self, **each)._bytes(config) for flag, each in settings.items()}
        fitting = [
            f"{flag} ({size // 2**20:,})" for flag, size in bounds.items() if size <= present
        ]
        advice = "Use a smaller model or micro-batch, or fewer ranks on a machine."
        raise SetupError(
            f"A model of {parameter_count(config):,} parameters needs at least {needed // 2**20:,} "
            f"MiB in this run, but the machine has {present // 2**20:,}. "
            + (f"That would fit with {', or with '.join(fitting)}." if fitting else advice)
        )

    def _bytes(self, config: LlamaConfig | PortConfig) -> int:
        count = parameter_count(config)
        hidden = widths = layers = 0  # of a port only the count is known, and this is a lower bound
        if isinstance(config, LlamaConfig):
            hidden, layers = config.hidden_size, config.num_hidden_layers
            widths = 7 * hidden + 3 * config.intermediate_size  # less the heads' side
        adapters = (self.lora_rank or 0) * widths * layers
        trained, frozen = (adapters, count) if self.lora_rank else (count, 0)
        # ZeRO shards the weights from stage 3, the gradients from 2, and the moments from 1.
        sizes = {3: 4 * trained + 2 * frozen, 2: 4 * trained, 1: trained * self.state_bits // 4}
        shards = (size // (self.dp if self.zero >= stage else 1) for stage, size in sizes.items())
        state = sum(shards) // (self.tp * self.pp) if self.trains else 4 * count // self.tp
        # The head's input is whole, but the loss holds the logits of only one chunk of it.
        tokens = self.micro_batch_tokens
        head = tokens * hidden + min(tokens, CHUNK_ROWS) * config.vocab_size
        activations = 4 * head // (self.tp * self.pp)
        objects = _LAYER_OBJECT_BYTES * layers
        return self.ranks_on_machine * (state + activations + objects)


def parameter_count(config: LlamaConfig | PortConfig) -> int:
    """Count the elements of a Llama's weight matrices, leaving out norms and biases."""
    if isinstance(config, PortConfig):
        return config.parameter_count
    heads = 2 * (config.num_attention_heads + config.key_value_heads)
    layer = heads * config.head_width + 3 * config.intermediate_size
    tables = config.vocab_size * (1 if config.tie_word_embeddings else 2)
    return config.hidden_size * (config.num_hidden_layers * layer + tables)


def is_surely_cpu(device: str | None) -> bool:
    """Tell, without loading a framework, whether a run with this `device` must use the CPU."""
    has_driver = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")
    return device == "cpu" or (device is None and not has_driver)


def _machine_memory() -> int:
    """The bytes of physical memory, or a container's or a job's limit if that is lower."""
    physical: int = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, cgroups.memory_limit() or physical)
