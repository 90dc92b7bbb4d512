"""Refusing a model that cannot fit, before the system's out-of-memory killer does."""

from __future__ import annotations

import os
from dataclasses import dataclass

from polymp.errors import SetupError
from polymp.models.config import LlamaConfig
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

    def check(self, config: LlamaConfig) -> None:
        """Raise `SetupError` if even the lower bound exceeds the machine's memory."""
        count = parameter_count(config)
        weights = 4 * count // self.tp
        # ZeRO shards the weights from stage 3, the gradients from 2, and both moments from 1.
        shards = [self.dp if self.zero >= stage else 1 for stage in (3, 2, 1, 1)]
        state = sum(weights // (self.pp * each) for each in shards) if self.trains else weights
        # The head's input is whole, but the loss holds the logits of only one chunk of it.
        tokens = self.micro_batch_tokens
        head = tokens * config.hidden_size + min(tokens, CHUNK_ROWS) * config.vocab_size
        activations = 4 * head // (self.tp * self.pp)
        objects = _LAYER_OBJECT_BYTES * config.num_hidden_layers
        needed = self.ranks_on_machine * (state + activations + objects)
        if needed > (present := _machine_memory()):
            raise SetupError(
                f"A model of {count:,} parameters needs at least {needed // 2**20:,} MiB in this "
                f"run, but the machine has {present // 2**20:,}. Use a smaller model or "
                "micro-batch, fewer ranks on a machine, or ZeRO."
            )


def parameter_count(config: LlamaConfig) -> int:
    """Count the elements of a Llama's weight matrices, leaving out norms and biases."""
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
