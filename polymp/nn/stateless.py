"""Layers without weights: each applies one function of `polymp.ops`.

That function checks the layer's options, so most wrong ones are refused at the first call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from polymp import ops
from polymp.errors import check_number
from polymp.interfaces.types import Tensor
from polymp.nn.module import Module
from polymp.ops.losses import LossReduction
from polymp.ops.pooling import Size


class _FunctionLayer(Module):
    """A layer that calls a function on its inputs, with fixed keyword options."""

    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__()
        self._function, self._options = function, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._function(*inputs, **self._options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())


class Identity(Module):
    """A layer that returns its input unchanged."""

    def forward(self, x: Any) -> Any:
        return x


class Dropout(Module):
    """A layer that applies `ops.dropout` in training mode, and does nothing in evaluation mode.

    Args:
        p: The probability of zeroing an element.

    Raises:
        SetupError: `p` is not a number from 0 to 1.

    Example:
        >>> layer = nn.Dropout(0.9)
        >>> _ = layer.eval()
        >>> polymp.to_numpy(layer(ops.ones([3]))).tolist()
        [1.0, 1.0, 1.0]
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_number("p", p, 0, 1, bounds="[]")
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.training)


class ReLU(_FunctionLayer):
    """A layer that applies the ReLU activation, `max(x, 0)`."""

    def __init__(self) -> None:
        super().__init__(ops.relu)


class SiLU(_FunctionLayer):
    """A layer that applies the SiLU activation, `x * sigmoid(x)`."""

    def __init__(self) -> None:
        super().__init__(ops.silu)


class Tanh(_FunctionLayer):
    """A layer that applies the hyperbolic tangent."""

    def __init__(self) -> None:
        super().__init__(ops.tanh)


class Sigmoid(_FunctionLayer):
    """A layer that applies the logistic sigmoid, `1 / (1 + exp(-x))`."""

    def __init__(self) -> None:
        super().__init__(ops.sigmoid)


class GELU(_FunctionLayer):
    """A layer that applies the GELU activation.

    Args:
        approximate: "none" for the exact form, or "tanh" for the approximation that GPT-2 uses.

    Raises:
        SetupError: At a call, if `approximate` is neither of these.
    """

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        super().__init__(ops.gelu, approximate=approximate)


class LeakyReLU(_FunctionLayer):
    """A layer that keeps positive elements, and multiplies the others by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__(ops.leaky_relu, negative_slope=negative_slope)


class Softmax(_FunctionLayer):
    """A layer that applies the softmax, in at least float32.

    Args:
        dim: The dimension along which the results add up to 1.

    Raises:
        SetupError: At a call, if the input has no dimension `dim`.
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__(ops.softmax, dim=dim)


class Flatten(_FunctionLayer):
    """A layer that merges a range of dimensions into one, by default all but the batch.

    Args:
        start_dim: The first dimension to merge.
        end_dim: The last dimension to merge, inclusive.

    Raises:
        SetupError: At a call, if the input lacks one of the two dimensions.

    Example:
        >>> tuple(nn.Flatten()(ops.zeros([2, 3, 4])).shape)
        (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__(ops.flatten, start_dim=start_dim, end_dim=end_dim)


class MaxPool2d(_FunctionLayer):
    """A layer that takes the largest value in each window of `[batch, channels, height, width]`.

    Args:
        kernel_size: The window's size: one integer, or one for height and one for width.
        stride: The step between windows; `kernel_size` by default.
        padding: The rows and columns to add on each side. They never give the maximum.
        dilation: The step between a window's elements.
        ceil_mode: Keep a last window that reaches past the end.

    Raises:
        SetupError: At a call, if the input is not made of images, or a size is invalid.
    """

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        super().__init__(ops.max_pool2d, **window, dilation=dilation, ceil_mode=ceil_mode)


class AvgPool2d(_FunctionLayer):
    """A layer that takes the mean of each window of `[batch, channels, height, width]`.

    Args:
        kernel_size: The window's size: one integer, or one for height and one for width.
        stride: The step between windows; `kernel_size` by default.
        padding: The rows and columns of zeros to add on each side.
        ceil_mode: Keep a last window that reaches past the end.
        count_include_pad: Whether the padding counts in the mean.

    Raises:
        SetupError: At a call, if the input is not made of images, or a size is invalid.
    """

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        super().__init__(
            ops.avg_pool2d, **window, ceil_mode=ceil_mode, count_include_pad=count_include_pad
        )


class AdaptiveAvgPool2d(_FunctionLayer):
    """A layer that averages `[batch, channels, height, width]` to a fixed height and width.

    Args:
        output_size: The result's height and width: one integer for both, or two.

    Raises:
        SetupError: At a call, if the input is not made of images, or the size is invalid.
    """

    def __init__(self, output_size: Size) -> None:
        super().__init__(ops.adaptive_avg_pool2d, output_size=output_size)


class MSELoss(_FunctionLayer):
    """A layer that returns the squared error when called as `layer(prediction, target)`.

    Args:
        reduction: "mean", "sum", or "none" for the loss of each element.

    Raises:
        SetupError: At a call, if the two shapes differ, or `reduction` is invalid.
    """

    def __init__(self, *, reduction: LossReduction = "mean") -> None:
        super().__init__(ops.mse_loss, reduction=reduction)


class CrossEntropyLoss(_FunctionLayer):
    """A layer that returns `ops.cross_entropy` when called as `layer(logits, labels)`.

    Args:
        ignore_index: A label that counts neither in the sum nor in the divisor of the mean.
        reduction: "mean", "sum", or "none" for a loss in the shape of the labels.
        label_smoothing: The share of the target, from 0 to 1, to spread evenly over all classes.

    Raises:
        SetupError: At a call, for the reasons that `ops.cross_entropy` gives.

    Example:
        >>> criterion = nn.CrossEntropyLoss(reduction="sum")
        >>> round(polymp.to_numpy(criterion(ops.zeros([2, 2]), polymp.tensor([0, 1]))).item(), 3)
        1.386
    """

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: LossReduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            ops.cross_entropy,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
