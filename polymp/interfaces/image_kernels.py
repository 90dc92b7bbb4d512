"""Convolution and pooling, composed from array operators."""

from __future__ import annotations

import itertools
import math
from typing import TypeAlias

from polymp.interfaces.array_kernels import ArrayKernels
from polymp.interfaces.types import Tensor

Pair: TypeAlias = tuple[int, int]
"""A setting for the height and for the width."""


class ImageKernels(ArrayKernels):
    """The part of `Kernels` that works on `[batch, channels, height, width]`.

    The composed methods copy every window of the image, so override them for real use.
    """

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> Tensor:
        """Convolve with a weight of shape `[out, channels / groups, height, width]`."""
        outputs, inputs, *kernel = weight.shape
        windows = self._windows(x, (kernel[0], kernel[1]), stride, padding, 0.0, dilation)
        batch, _, area, height, width = windows.shape
        columns = self.reshape(windows, [batch, groups, inputs * area, height * width])
        filters = self.reshape(weight, [groups, outputs // groups, inputs * area])
        if bias is not None:  # as one more term of the product, so that the result is rounded once
            filters = self.concat([filters, self.reshape(bias, [groups, outputs // groups, 1])], 2)
            columns = self.concat([columns, self._border(columns, 2, 1, 1.0)], 2)
        return self.reshape(self.matmul(filters, columns), [batch, outputs, height, width])

    def max_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
        """Take each window's maximum. Of equal values, the first gets the whole gradient."""
        windows = self._windows(x, kernel, stride, padding, -math.inf)
        batch, channels, _, height, width = windows.shape
        first = self.reshape(self.argmax(windows, 2), [batch, channels, 1, height, width])
        return self.reshape(self.gather(windows, 2, first), [batch, channels, height, width])

    def avg_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
        """Take each window's mean, in which the padding counts as zeros."""
        return self.reduce("mean", self._windows(x, kernel, stride, padding, 0.0), [2], False)

    def adaptive_avg_pool2d(self, x: Tensor, size: Pair) -> Tensor:
        """Average an image down to `size`. Windows overlap where that does not divide it."""
        for dim, count in zip((2, 3), size, strict=True):
            length, means = x.shape[dim], []
            for index in range(count):
                start, stop = index * length // count, math.ceil((index + 1) * length / count)
                window = self.narrow(x, dim, start, stop - start)
                means.append(self.reduce("mean", window, [dim], True))
            x = self.concat(means, dim)
        return x

    def _windows(
        self,
        x: Tensor,
        kernel: Pair,
        stride: Pair,
        padding: Pair,
        fill: float,
        dilation: Pair = (1, 1),
    ) -> Tensor:
        """Return `[batch, channels, elements of a window, output height, output width]`."""
        slices = []
        settings = zip(kernel, stride, padding, dilation, strict=True)
        for dim, (size, step, pad, gap) in enumerate(settings, 2):
            if pad:
                border = self._border(x, dim, pad, fill)
                x = self.concat([border, x, border], dim)
            starts = x.shape[dim] - gap * (size - 1)
            slices.append([slice(n * gap, n * gap + starts, step) for n in range(size)])
        parts = [x[:, :, rows, columns] for rows, columns in itertools.product(*slices)]
        batch, channels, height, width = parts[0].shape
        shape = [batch, channels, 1, height, width]
        return self.concat([self.reshape(part, shape) for part in parts], 2)
