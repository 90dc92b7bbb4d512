"""Linear layers whose weights are split over the tensor-parallel group.

Each starts from its part of the weights that `Linear` would draw, and is a plain linear layer when
the group has one rank. `sequence_parallel` and `group` default to the mesh's. They implement
`ParallelLinear` over the backend's `TensorParallel`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from polymp import ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import redistribute, sending_as
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.tensor_parallel import Placement, Split
from polymp.interfaces.types import Tensor
from polymp.native.patching import is_wrapped
from polymp.native.splits import check_divisible, even_split
from polymp.native.walking import is_sharded
from polymp.nn import initial
from polymp.nn.module import Layer, Module
from polymp.numerics.fusion import is_inside_compiled_layer
from polymp.numerics.policy import active_policy, downcast, upcast
from polymp.ops.parallel import SEQUENCE_DIM
from polymp.ops.tensors import read_only_split
from polymp.registry import backend


class ParallelLayer(Layer):
    weight: Tensor
    bias: Tensor | None
    transposed = False
    """Whether the weight is `[in, out]`, as in a Paddle model that `parallelize` has split."""
    transposed_everywhere = False
    """Whether it is so on every backend and in weight files too, as a `TransposedLinear`'s is."""
    is_planned = False
    """Whether `parallelize` has made it."""
    packed_parts = 1
    """How many outputs lie side by side in a column layer's. A rank gets its features of each."""

    def __init__(self, sequence_parallel: bool | None, group: Collectives | None) -> None:
        super().__init__()
        mesh = current_mesh()
        self.group = group or mesh.tp_group
        wanted = mesh.sequence_parallel if sequence_parallel is None else sequence_parallel
        self.sequence_parallel = wanted and self.group.size > 1
        self.splits: dict[str, Split] = {}

    def extra_repr(self) -> str:
        return f"shard={tuple(self.weight.shape)}, ranks={self.group.size}"

    def prepare(self, x: Tensor, rounds: bool = False) -> Tensor:
        """The whole input of a product that is split by output. `rounds` says that it will."""
        if self.group.size == 1:
            return x
        with sending_as(_operand_dtype() if rounds else None):
            return redistribute(x, self.group, self._outside, "whole", gradient="partial")

    @property
    def _outside(self) -> Placement:
        """How the ranks hold the activations between a row layer and the next column layer."""
        return SEQUENCE_DIM if self.sequence_parallel else "whole"

    def _create(self, inputs: int, outputs: int, bias: bool, dtype: Any, device: Any) -> None:
        self.in_features, self.out_features = inputs, outputs
        self.weight, self.bias = initial.weight_and_bias(
            (outputs, inputs), bias, dtype, device, self.splits
        )

    def _weight(self) -> Tensor:
        return self.weight

    def _local_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._product(x, self._weight(), bias)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._linear(x, ops.transpose(weight, 0, 1) if self.transposed else weight, bias)

    def _reduced(self, partial: Tensor) -> Tensor:
        """The sum over ranks: whole, or this rank's positions under sequence parallel."""
        with sending_as(_result_dtype()):
            y = redistribute(partial, self.group, "partial", self._outside)
        if self.group.size > 1:
            current_mesh().random.select(self.sequence_parallel, y.shape, SEQUENCE_DIM)
        return y


class ColumnParallelLinear(ParallelLayer):
    """A linear layer whose output features are split over the tensor ranks.

    It takes the whole input, and returns this rank's features. It starts from its shard of the
    weights that `Linear` would draw, and with one rank it is a `Linear`.

    Args:
        in_features: As for `Linear`, and so are `out_features`, `bias`, `dtype` and `device`.
        gather_output: Give every rank all the output features.
        sequence_parallel: Take only this rank's positions, and return all of them. By default,
            what `polymp.init` was told.
        group: The ranks that split the layer; the mesh's tensor group by default.

    Raises:
        SetupError: The ranks cannot share `out_features` equally.

    Example:
        >>> mlp = nn.Sequential(nn.ColumnParallelLinear(4, 16), nn.RowParallelLinear(16, 4))
        >>> tuple(mlp(ops.ones([2, 4])).shape)
        (2, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        sequence_parallel: bool | None = None,
        group: Collectives | None = None,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__(sequence_parallel, group)
        _check_features(in_features, out_features)
        self.gather_output = gather_output
        split = even_split(type(self).__name__, "output features", out_features, 0, self.group)
        self.splits.update(weight=split, bias=split)
        self._create(in_features, out_features, bias, dtype, device)

    def forward(self, x: Tensor, *, prepared: bool = False) -> Tensor:
        """`prepared` says that `apply_columns` has already made the input whole."""
        if self.group.size == 1:
            return self._local_product(x, self.bias)
        source = None if prepared else self._outside
        with sending_as(_operand_dtype()):
            y = backend().tensor_parallel.column_linear(self, x, source, self._local_product)
        part = *y.shape[:-1], y.shape[-1] // self.packed_parts
        current_mesh().random.select(not self.gather_output, part)
        if self.gather_output or self.packed_parts > 1:
            y = redistribute(y, self.group, -1, "whole")
        if self.gather_output or self.packed_parts == 1:
            return y
        parts = ops.reshape(y, (*y.shape[:-1], self.packed_parts, -1))
        return ops.flatten(redistribute(parts, self.group, "whole", -1), -2)


class ScaleColumnParallelLinear(ColumnParallelLinear):
    """A `ColumnParallelLinear` whose weight learns more slowly, or faster, than the rest.

    Args:
        weight_scale: Multiplies the weight's gradient, and leaves the forward value alone.
        options: The keyword arguments of `ColumnParallelLinear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_scale: float = 1.0,
        **options: Any,
    ) -> None:
        check_number("weight_scale", weight_scale)
        super().__init__(in_features, out_features, bias, **options)
        self.weight_scale = weight_scale

    def _weight(self) -> Tensor:
        return _scale_gradient(self.weight, self.weight_scale)


class RowParallelLinear(ParallelLayer):
    """A linear layer whose input features are split over the tensor ranks.

    It takes this rank's features, as a `ColumnParallelLinear` returns them, and every rank gets
    the sum of the ranks' products. The arguments not listed are as for that layer.

    Args:
        split_input: Take all the input features, and keep this rank's.
        sequence_parallel: Return only this rank's positions of the sum.

    Raises:
        SetupError: The ranks cannot share `in_features` equally.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        split_input: bool = False,
        sequence_parallel: bool | None = None,
        group: Collectives | None = None,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__(sequence_parallel, group)
        _check_features(in_features, out_features)
        self.split_input = split_input
        name = type(self).__name__
        self.splits["weight"] = even_split(name, "input features", in_features, 1, self.group)
        self._create(in_features, out_features, bias, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return self._local_product(x, self.bias)
        if self.split_input:
            x = redistribute(x, self.group, "whole", -1)
        parallel = backend().tensor_parallel
        with sending_as(_result_dtype()):
            y = parallel.row_linear(self, x, self._outside, self._local_product, downcast)
        current_mesh().random.select(self.sequence_parallel, y.shape, SEQUENCE_DIM)
        return downcast(y)


class RewardModelLinear(ParallelLayer):
    """A linear head that is too narrow to split, such as a reward model's single output.

    Every rank holds all of it and gets the whole output. Under sequence parallel it first gathers
    the positions. The arguments are as for `ScaleColumnParallelLinear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        bias: bool = True,
        *,
        weight_scale: float = 1.0,
        sequence_parallel: bool | None = None,
        group: Collectives | None = None,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__(sequence_parallel, group)
        _check_features(in_features, out_features)
        check_number("weight_scale", weight_scale)
        self.weight_scale = weight_scale
        self._create(in_features, out_features, bias, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        if self.sequence_parallel:
            current_mesh().random.select(split=False)
            x = redistribute(x, self.group, SEQUENCE_DIM, "whole")
        return self._product(x, _scale_gradient(self.weight, self.weight_scale), self.bias)


class FeedForward(Module):
    """A tensor-parallel SwiGLU block, which computes `w3(silu(w1(x)) * w2(x))`.

    Args:
        in_features: The width of the input.
        hidden_features: The width between the layers, rounded up to `multiple_of`.
        out_features: The width of the output; that of the input by default.
        bias: Whether the three linears have biases.
        options: `sequence_parallel`, `group`, `dtype` and `device`, for each linear.

    Raises:
        SetupError: The ranks cannot share the hidden features equally.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        multiple_of: int = 256,
        **options: Any,
    ) -> None:
        super().__init__()
        check_integer("hidden_features", hidden_features)
        check_integer("multiple_of", multiple_of)
        hidden = hidden_features + -hidden_features % multiple_of
        group = options.get("group") or current_mesh().tp_group
        check_divisible("FeedForward", {"hidden features": hidden}, group.size)
        self.w1 = ColumnParallelLinear(in_features, hidden, bias, **options)
        self.w2 = ColumnParallelLinear(in_features, hidden, bias, **options)
        outputs = in_features if out_features is None else out_features
        self.w3 = RowParallelLinear(hidden, outputs, bias, **options)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = join_columns(x, [self.w1, self.w2])
        y: Tensor = self.w3(ops.silu(gate) * up)
        return y


def apply_columns(x: Tensor, layers: Iterable[ColumnParallelLinear]) -> list[Tensor]:
    """Apply several column layers to one input, with one collective for all of them.

    Args:
        x: The input, as each layer would take it.
        layers: Such as the query, key and value projections. Their outputs come in this order.

    Raises:
        SetupError: The layers differ in `group` or `sequence_parallel`.
    """
    layers = list(layers)
    if not all(isinstance(layer, ColumnParallelLinear) for layer in layers):  # such as adapters
        return [layer(x) for layer in layers]
    if len({(id(layer.group), layer.sequence_parallel) for layer in layers}) != 1:
        raise SetupError("apply_columns needs layers with one group and one sequence_parallel.")
    # A layer that is kept in float32 has a wrapper.
    prepared = layers[0].prepare(x, rounds=not any(map(is_wrapped, layers)))
    return [layer(prepared, prepared=True) for layer in layers]


def join_columns(x: Tensor, layers: Sequence[ColumnParallelLinear]) -> Sequence[Tensor]:
    """`apply_columns` as one wide product where that pays, so the results must not be written to.

    It pays where the weights are copied anyway: by a compiler, or by a cast to half precision.
    """
    policy, is_compiled = active_policy(), is_inside_compiled_layer()
    casts = policy and policy.is_half and not (policy.emulated or backend().runtime.is_tracing())
    # ZeRO 3 can free a layer's weight between the passes, but not a joined copy of it.
    pays = is_compiled or (casts and not any(map(is_sharded, layers)))
    if not (pays and all(_is_plain(each, layers[0]) for each in layers)):
        return apply_columns(x, layers)
    weight = ops.cat([downcast(each.weight) for each in layers])
    biases = [each.bias for each in layers if each.bias is not None]
    y = ops.linear(layers[0].prepare(x, rounds=True), weight, ops.cat(biases) if biases else None)
    if layers[0].group.size > 1:
        current_mesh().random.select(True, (*y.shape[:-1], layers[-1].weight.shape[0]))
    return read_only_split(y, [each.weight.shape[0] for each in layers], -1)


def _result_dtype() -> str | None:
    """The half dtype that products round their results to, if there is one."""
    policy = active_policy()
    return policy.dtype if policy and policy.is_half else None


def _operand_dtype() -> str | None:
    """The same for their inputs, which an FP8 product takes unrounded."""
    policy = active_policy()
    return None if policy and policy.fp8 else _result_dtype()


def _is_plain(layer: ColumnParallelLinear, first: ColumnParallelLinear) -> bool:
    """Whether calling the layer is nothing but a product, of the same kind as the first one's."""
    if type(layer) is not ColumnParallelLinear or layer.transposed or layer.gather_output:
        return False
    is_watched = is_wrapped(layer) or backend().modules.has_hooks(layer)
    kinds = [(each.group, each.sequence_parallel, each.bias is None) for each in (layer, first)]
    return kinds[0] == kinds[1] and not (is_watched or is_wrapped(layer, "_linear"))


def _scale_gradient(weight: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return weight
    restore = functools.partial(ops.astype, dtype=ops.dtype(weight))
    return backend().autograd.custom_gradient(
        weight, lambda w: w, lambda gradient: restore(upcast(gradient) * scale)
    )


def _check_features(in_features: int, out_features: int) -> None:
    check_integer("in_features", in_features)
    check_integer("out_features", out_features)
