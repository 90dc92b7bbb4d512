"""The contract of a backend's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from polymp.interfaces.array_kernels import Elementwise as Elementwise
from polymp.interfaces.array_kernels import Reduction as Reduction
from polymp.interfaces.image_kernels import ImageKernels
from polymp.interfaces.image_kernels import Pair as Pair
from polymp.interfaces.types import HALF_DTYPES, Tensor


@dataclass(frozen=True)
class OptimizerUpdate:
    """The inputs of one optimizer step, for flat tensors that share their hyperparameters."""

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    """They have yet to be multiplied by `gradient_factor`, and may be overwritten."""
    moments: Sequence[Sequence[Tensor]]
    """Each weight's optimizer state, such as AdamW's first and second moment."""
    step: int
    """The number of this update for these weights, counted from 1."""
    lr: float
    weight_decay: float
    gradient_factor: float
    """The factor that unscales and clips the gradients."""

    def each(self) -> Iterator[tuple[Tensor, Tensor, Sequence[Tensor]]]:
        """Yield each weight, its gradient times `gradient_factor`, and its moments."""
        factor = self.gradient_factor
        for weight, gradient, own in zip(self.weights, self.gradients, self.moments, strict=True):
            yield weight, gradient if factor == 1 else gradient * factor, own


class Kernels(ImageKernels):
    """A backend's operators, each with PyTorch's meaning.

    A backend must implement the abstract methods, which are all in `ArrayKernels`. Every other
    method is composed from those, and a backend overrides it where its framework has a kernel.
    A `fused_` method may decline, and its caller then composes the result.
    """

    replacements: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """The framework's kernels for functions that `polymp.ops` composes and marks `@replaceable`.

    The key is the function's name, less any leading underscore. A kernel takes the same arguments,
    and may return None to decline.
    """

    def dropout_functions(self) -> Sequence[tuple[object, str, Callable[..., Any]]]:
        """List the framework's dropout functions: a module, a name in it, and what stands in.

        That has the same signature and calls `ops.random.dropped`. It takes the function's place
        only under `same_dropout` and in a recorded run, which is how native layers get their masks.
        """
        return ()

    def is_autocasting(self, device: str) -> bool:
        """Tell whether the caller is inside the framework's own autocast."""
        return False

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`, for a weight of shape `[out, in]`."""
        if bias is not None and self.tensors.dtype(x) in HALF_DTYPES:
            # As one more term of the product, the bias is added before the result is rounded.
            x = self.concat([x, self._border(x, x.ndim - 1, 1, 1.0)], x.ndim - 1)
            weight, bias = self.concat([weight, self._along(bias, 0, 2)], 1), None
        product = self.matmul(x, self.permute(weight, [1, 0]))
        return product if bias is None else product + bias

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        """Return the rows of `weight` for int64 `ids` of any shape, which are all in range."""
        count, width = math.prod(ids.shape), weight.shape[1]
        index = self.expand(self.reshape(ids, [count, 1]), [count, width])
        return self.reshape(self.gather(weight, 0, index), [*ids.shape, width])

    def gelu(self, x: Tensor) -> Tensor:
        """Apply the exact GELU, not its tanh approximation."""
        return x * 0.5 * (1 + self.elementwise("erf", x * math.sqrt(0.5)))

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        """Apply the softmax along `dim`."""
        powers = self.elementwise("exp", self._less_maximum(x, dim))
        return powers / self.reduce("sum", powers, [dim], True)

    def log_softmax(self, x: Tensor, dim: int) -> Tensor:
        """Apply the logarithm of the softmax along `dim`, with no lower limit on the result."""
        shifted = self._less_maximum(x, dim)
        total = self.reduce("sum", self.elementwise("exp", shifted), [dim], True)
        return shifted - self.elementwise("log", total)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each row's loss, from `[rows, classes]` logits. Every label is a valid class."""
        rows = logits.shape[0]
        chosen = self.gather(self.log_softmax(logits, 1), 1, self.reshape(labels, [rows, 1]))
        return -self.reshape(chosen, [rows])

    def layer_norm(self, x: Tensor, dims: int, eps: float) -> Tensor:
        """Normalise over the last `dims` dimensions, with no weight or bias."""
        last = range(x.ndim - dims, x.ndim)
        centred = x - self.reduce("mean", x, last, True)
        variance = self.reduce("mean", self.elementwise("square", centred), last, True)
        return centred * self.elementwise("rsqrt", variance + eps)

    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """Normalise each channel of `[batch, channels, ...]`.

        In training it uses the batch's statistics, and moves the running ones in place by the
        fraction `momentum` towards the batch's mean and its unbiased variance. Only then may those
        be None.
        """

        def by_channel(vector: Tensor) -> Tensor:
            return self._along(vector, 1, x.ndim)

        others = [0, *range(2, x.ndim)]
        if not training:
            assert running_mean is not None
            assert running_var is not None
            centred, variance = x - by_channel(running_mean), running_var
        else:
            mean = self.reduce("mean", x, others, False)
            centred = x - by_channel(mean)
            variance = self.reduce("mean", self.elementwise("square", centred), others, False)
            count = math.prod(x.shape) / x.shape[1]
            unbiased = variance * (count / (count - 1))
            for running, new in (running_mean, mean), (running_var, unbiased):
                if running is not None:
                    self.tensors.copy_(running, running + (new - running) * momentum)
        factor = self.elementwise("rsqrt", variance + eps) * weight
        return centred * by_channel(factor) + by_channel(bias)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply a rotary embedding to the pairs `x[..., i]` and `x[..., half + i]`.

        `x` has the shape `[..., length, 2 * half]`, and the tables broadcast to its halves.
        """
        half = cos.shape[-1]
        a, b = (self.narrow(x, x.ndim - 1, start, half) for start in (0, half))
        return self.concat([a * cos - b * sin, b * cos + a * sin], x.ndim - 1)

    def sum_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Add up the squares of all elements of float32 tensors, into float64 of shape `[1]`.

        The gradient norm calls it for tensors that have no `Tensors.host_view`.
        """
        flats = (self.reshape(each, [math.prod(each.shape)]) for each in tensors)
        wide = (self.tensors.cast(each, "float64") for each in flats)
        sums = [self.reduce("sum", each * each, [0], True) for each in wide]
        return self.reduce("sum", self.concat(sums, 0), [0], True)

    def fused_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        scale: float,
        bias: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor | None:
        """Compute attention over `[batch, heads, length, width]`, or return None to decline.

        Args:
            query: The queries.
            key: The keys, whose number of heads divides the query's.
            value: The values, with the keys' heads and length.
            causal: Whether query i sees only the keys 0 to i. It is False if there is a bias.
            scale: The factor on the scores.
            bias: Finite float32 or float64 terms that broadcast to the scores, and may need a
                gradient. -1e30 or less forbids a key. For a query with no allowed key any finite
                result will do, since the caller multiplies it by zero.
            dropout: The probability, below 1, of dropping an attention weight.
        """
        return None

    def fused_packed_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        window: int | None,
        scale: float,
        dropout: float,
    ) -> Tensor | None:
        """Compute `ops.packed_attention` with a `dropout` below 1, or return None to decline.

        `starts` may be in any order. Repeats, and those outside the row, begin no sequence.
        """
        return None

    def fused_rms_norm(
        self, x: Tensor, dims: int, weight: Tensor | None, eps: float
    ) -> Tensor | None:
        """Apply RMSNorm over the last `dims` dimensions, or return None to decline."""
        return None

    def fused_adamw_(self, update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> bool:
        """Apply AdamW to the weights and moments in place and return True, or False to decline."""
        return False

    def _less_maximum(self, x: Tensor, dim: int) -> Tensor:
        """Shift `x` so that its exponential cannot overflow."""
        return x - self.reduce("amax", self.autograd.detach(x), [dim], True)
