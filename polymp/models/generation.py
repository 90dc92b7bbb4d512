"""Generating tokens with a Llama, one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import polymp
from polymp import ops
from polymp.errors import NonFiniteError, check_integer, check_number
from polymp.interfaces.types import Array
from polymp.models.cache import KeyValueCache
from polymp.models.ported import logits_of
from polymp.native import walking
from polymp.numerics.policy import Policy, precision_context

# A long prompt goes in by parts, so that attention's scores stay small.
_PROMPT_PART = 1024


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen, as in transformers. Temperature 0 takes the likeliest."""

    temperature: float = 0
    seed: int = 0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_integer("--top-k", self.top_k, 0)
        check_number("--top-p", self.top_p, 0, 1, bounds="(]")
        check_number("--repetition-penalty", self.repetition_penalty, bounds="()")

    def scores(self, logits: Array, earlier: Iterable[int]) -> Array:
        """The logits of the distribution to draw from."""
        scores, seen, penalty = logits.astype(np.float64), list(earlier), self.repetition_penalty
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if not self.temperature:
            return scores
        scores /= self.temperature
        if self.top_k or self.top_p < 1:
            best = np.sort(scores)[::-1][: self.top_k or None]
            shares = np.cumsum(np.exp(best - best[0]))
            scores[scores < best[np.searchsorted(shares, self.top_p * shares[-1])]] = -np.inf
        return scores


class Generator:
    """Takes over a model on one rank, which is good only for generating from then on."""

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        device = polymp.current_mesh().device
        # A token's time goes into reading the weights, so even slow half-precision kernels win.
        has_kernels = polymp.backend().has_kernels(precision, device)
        policy = Policy.resolve(precision, False if has_kernels else None, device)
        self._model, self._policy = model, policy if policy.is_half else None
        model.eval()
        self._is_ported = hasattr(model, "needs_mask")
        if self._is_ported:
            return
        if policy.is_half and not policy.emulated:  # once, and not again for each token
            tensors = polymp.backend().tensors
            for slot in walking.parameter_slots(model):
                if slot.tensor.ndim == 2:
                    tensors.set_storage_(slot.tensor, policy.downcast(ops.detach(slot.tensor)))
        for block in model.model.layers:
            block.join_projections()

    def tokens(self, prompt: Sequence[int], sampling: Sampling | None = None) -> Iterator[int]:
        """Yield the tokens that follow the prompt, without end.

        NumPy does the drawing, so that a seed gives the same text on every backend.
        """
        sampling, text = sampling or Sampling(), list(prompt)
        cache, random = KeyValueCache(), np.random.default_rng(sampling.seed)
        while True:
            scores = sampling.scores(self._next_logits(text, cache), set(text))
            if sampling.temperature:  # the best score after Gumbel noise is a draw from the softmax
                scores += random.gumbel(size=scores.shape)
            text.append(int(scores.argmax()))
            yield text[-1]

    def _next_logits(self, text: list[int], cache: KeyValueCache) -> Array:
        model, is_own = self._model, not self._is_ported
        with (
            polymp.backend().autograd.inference(),
            precision_context(self._policy, intercepts=False),
        ):
            for start in range(cache.position, len(text), _PROMPT_PART) if is_own else ():
                ids = text[start : start + _PROMPT_PART]
                positions = ops.arange(len(ids), "float32") + start
                cache.rotation = model.model.layers[0].self_attn.rotary_emb.tables(positions)
                cache.position += len(ids)
                hidden = model.model(polymp.tensor([ids]), cache)
            if is_own:
                logits = model.lm_head(ops.narrow(hidden, 1, -1, 1))
            else:  # a port has no cache, and reads the whole text for each token
                logits = ops.narrow(logits_of(model, polymp.tensor([text])), 1, -1, 1)
        scores = polymp.to_numpy(ops.astype(logits, "float32")).reshape(-1)
        if not np.isfinite(scores).all():
            dtype = self._policy.dtype if self._policy else "float32"
            raise NonFiniteError(f"The model's logits are not finite in {dtype}.")
        return scores
