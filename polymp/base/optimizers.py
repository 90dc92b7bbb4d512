"""The optimizers of a framework whose API follows PyTorch's, with its `param_groups`."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

from polymp.errors import SetupError
from polymp.interfaces.types import HALF_DTYPES, Tensor
from polymp.native import arrays
from polymp.optim.native import NativeOptimizer, OtherAlgorithmError
from polymp.optim.optimizers import SGD, AdamW
from polymp.optim.weight_groups import OptimizerState, WeightGroup
from polymp.registry import backend

# A group is read in every step, and checking an algorithm's settings takes longer than the rest.
_adamw, _sgd = functools.lru_cache(AdamW), functools.lru_cache(SGD)


class TorchLikeOptimizer(NativeOptimizer):
    """Reads `param_groups` and the state by parameter. A backend says where those are kept."""

    adam: ClassVar[type]
    adamw: ClassVar[type]
    sgd: ClassVar[type]
    elementwise: ClassVar[tuple[type, ...]]
    """The framework's other optimizers that update each element by itself."""
    by_parameter: ClassVar[tuple[type, ...]]
    """Those that need a whole parameter, but nothing of the others."""
    state_keys: ClassVar[Mapping[str, str]] = {}
    """The framework's name for each moment that PyTorch calls otherwise."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._has_stepped = False

    @abstractmethod
    def param_groups(self) -> list[tuple[Sequence[Tensor], MutableMapping[str, Any]]]:
        """Each group's parameters, and its live options."""

    @abstractmethod
    def state_table(self) -> MutableMapping[Any, Any]:
        """The live table that has a dict of state for each parameter."""

    @abstractmethod
    def has_hooks(self) -> bool:
        """Whether `step` runs more than its class's own method."""

    def parameters(self) -> list[Tensor]:
        return [each for parameters, _ in self.param_groups() for each in parameters]

    def rate(self) -> float | None:
        rate = self.param_groups()[0][1].get("lr")
        return None if rate is None else float(rate)

    def groups(self) -> list[WeightGroup]:
        # A subclass may override any part of the update.
        if type(self.optimizer) not in (self.adam, self.adamw, self.sgd):
            raise OtherAlgorithmError("it is not the framework's own AdamW, Adam or SGD")
        if self.has_hooks():
            raise OtherAlgorithmError("its step has hooks or was replaced")
        try:
            return [self.group(tuple(members), options) for members, options in self.param_groups()]
        except SetupError as out_of_range:
            raise OtherAlgorithmError(str(out_of_range).rstrip(".")) from None

    def group(self, parameters: tuple[Tensor, ...], options: Mapping[str, Any]) -> WeightGroup:
        """One group of an AdamW, Adam or SGD, in polymp's terms."""
        for flag in ("amsgrad", "maximize", "dampening", "differentiable"):
            if options.get(flag):
                raise OtherAlgorithmError(f"it has {flag}={options[flag]}")
        kind = type(self.optimizer)
        lr, decay = float(options["lr"]), float(options["weight_decay"])
        if kind is self.sgd:
            momentum = float(options["momentum"])
            sgd = _sgd(momentum=momentum, nesterov=bool(options["nesterov"] and momentum))
            return WeightGroup(parameters, sgd, lr, decay)
        adamw = _adamw(betas=tuple(map(float, options["betas"])), eps=float(options["eps"]))
        if options.get("decoupled_weight_decay", kind is self.adamw):
            return WeightGroup(parameters, adamw, lr, decay)
        return WeightGroup(parameters, adamw, lr, 0.0, l2=decay)

    def is_elementwise(self) -> bool:
        known = self.adam, self.adamw, self.sgd, *self.elementwise
        return type(self.optimizer) in known and not self.has_hooks()

    def is_by_parameter(self) -> bool:
        is_known = type(self.optimizer) in self.by_parameter and not self.has_hooks()
        return is_known or self.is_elementwise()

    def step(self, factor: float) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._match_state_to_weights()
        rates = [(each, each["lr"]) for _, each in self.param_groups()] if factor != 1 else []
        try:
            for options, rate in rates:
                options["lr"] = rate * factor
            self.optimizer.step()
        finally:
            for options, rate in rates:
                options["lr"] = rate

    def has_state(self) -> bool:
        return any(state for state in self.state_table().values() if isinstance(state, dict))

    def states(self, moments: Sequence[str]) -> dict[int, OptimizerState]:
        keys, found = [self.state_keys.get(name, name) for name in moments], {}
        for parameter in self.parameters() if keys else ():
            state = self.state_table().get(parameter, {})
            if all(state.get(key) is not None for key in keys):
                count = int(state.get("step", self.shared_count or 1))  # SGD keeps none
                found[id(parameter)] = OptimizerState([state[key] for key in keys], count)
        return found

    def set_states(self, moments: Sequence[str], states: Mapping[int, OptimizerState]) -> None:
        keys = [self.state_keys.get(name, name) for name in moments]
        for parameter in self.parameters():
            if state := states.get(id(parameter)):
                self.state_table()[parameter] = dict(zip(keys, state.moments, strict=False))

    def clear_states(self) -> None:
        table = self.state_table()
        for parameter in filter(table.__contains__, self.parameters()):
            table[parameter] = {}

    def state_dict(self) -> dict[Any, Any]:
        return dict(type(self.optimizer).state_dict(self.optimizer))

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def settings(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in options.items() if key not in ("params", "param_names")}
            for _, options in self.param_groups()
        ]

    def set_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        tensors = backend().tensors
        for (_, options), given in zip(self.param_groups(), settings, strict=True):
            for key, value in given.items():
                if tensors.is_tensor(old := options.get(key)):
                    tensors.copy_(options[key], arrays.tensor(value, tensors.dtype(options[key])))
                else:
                    options[key] = tuple(value) if isinstance(old, tuple) else value

    def _match_state_to_weights(self) -> None:
        """A trainer may have moved, widened or repacked a weight since its state was made."""
        tensors = backend().tensors
        for parameter in self.parameters():
            state, device = self.state_table().get(parameter, {}), tensors.device(parameter)
            for key, value in state.items():
                if key == "step" or not arrays.is_floating(value) or value.shape != parameter.shape:
                    continue
                dtype = tensors.dtype(parameter if tensors.dtype(value) in HALF_DTYPES else value)
                is_alike = (tensors.dtype(value), tensors.device(value)) == (dtype, device)
                if not (is_alike and tensors.is_contiguous(value)):
                    state[key] = arrays.tensor(value, dtype, device)
