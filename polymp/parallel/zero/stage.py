"""The contract of a ZeRO stage, and the shards that it hands to the optimizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.native.patching import Patches
from polymp.registry import backend


@dataclass(frozen=True)
class ParameterShard:
    """The elements of a parameter that this rank updates, and their gradient, as flat views."""

    parameter: Tensor
    values: Tensor
    gradient: Tensor


class ZeroStage(ABC):
    """Keeps a rank's weights and gradients, and sums the gradients over the data ranks.

    Inside `step`, the engine runs the passes, calls `finish`, updates the shards that it gives,
    and calls `publish`.
    """

    shards_updates = True
    """Whether each data rank updates its own shards, rather than all the weights."""
    shards_weights = False
    """Whether the model's parameters are shards, which must be gathered before use."""
    communicates_each_pass = True
    """If so, all data ranks must run equally many passes."""
    gradient_bytes = 0
    """The size of the summed gradients that this rank held at the end of the last step."""

    def patch_parameters(self, patches: Patches) -> None:  # noqa: B027 - optional
        """Declare how the model's parameters are read, before anything converts them."""

    def patch_calls(self, patches: Patches) -> None:  # noqa: B027 - optional
        """Declare what goes around the calls of layers, and around their casts."""

    @contextmanager
    def step(self, passes: int) -> Iterator[None]:
        """Expect this many backward passes, and clean up also if the step fails."""
        self.begin(passes)
        try:
            yield
        finally:
            self.end()

    def running(self) -> AbstractContextManager[object]:
        """Entered around all the passes of a step or an evaluation."""
        return nullcontext()

    def forward(self) -> AbstractContextManager[object]:
        """Entered around each forward pass."""
        return nullcontext()

    def gathered_together(
        self, tensors: list[Tensor], rounded: Mapping[int, str]
    ) -> AbstractContextManager[list[Tensor]]:
        """Give the whole, differentiable values of all of a compiled layer's tensors at once.

        Those whose `id` is in `rounded` are only read, and may be rounded to that dtype.
        """
        return nullcontext(tensors)

    @abstractmethod
    def begin(self, passes: int) -> None:
        """Start a step with no gradients."""

    def backward(self, run: Callable[[], None], counts: bool) -> None:
        """Run a backward pass. Unless it `counts`, it is a filler whose gradients are dropped."""
        run()

    @abstractmethod
    def finish(self) -> list[ParameterShard]:
        """Wait for the sums. Returns this rank's shards of the parameters that any rank used."""

    def publish(self) -> None:  # noqa: B027 - optional
        """Hand the updated shards to the other data ranks."""

    @abstractmethod
    def end(self) -> None:
        """Let go of the step's gradients, also after a step that failed or was skipped."""

    def whole(self, tensor: Tensor) -> Tensor:
        """One of the model's tensors as it would be without ZeRO."""
        return tensor

    def offset_in_whole(self, tensor: Tensor) -> int | None:
        """Where a sharded parameter starts in the flattened whole one; None if it is whole."""
        return None

    @abstractmethod
    def spans(self) -> dict[int, range]:
        """The elements that this rank updates of each flattened parameter, by its `id`."""


def whole_shards(parameters: Sequence[Tensor]) -> list[ParameterShard]:
    """A shard that covers all of the tensor, for each parameter that has a gradient."""
    tensors, grad = backend().tensors, backend().autograd.grad

    def flat(tensor: Tensor) -> Tensor:
        packed = tensor if tensors.is_contiguous(tensor) else tensors.clone(tensor)
        return tensors.view(packed, 0, [numel(packed)])

    return [
        ParameterShard(each, flat(each), flat(gradient))
        for each in parameters
        if (gradient := grad(each)) is not None
    ]
