"""Paddle's own optimizers, which show neither their settings nor their parameters in public."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import paddle
from paddle import optimizer as optim
from paddle.regularizer import L1Decay, L2Decay

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.interfaces.weights import ParameterSettings
from polymp.optim.native import NativeOptimizer, OtherAlgorithmError
from polymp.optim.optimizers import SGD, AdamW
from polymp.optim.weight_groups import Clipping, OptimizerState, WeightGroup
from polymp_paddle.private_accumulators import Accumulators

_KNOWN = optim.AdamW, optim.Adam, optim.SGD, optim.Momentum
_ELEMENTWISE = (
    *_KNOWN, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam,
    optim.RMSProp, optim.Rprop,
)  # fmt: skip
_UNSET = ParameterSettings()


class PaddleOptimizer(NativeOptimizer):
    base = optim.Optimizer

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._accumulators = Accumulators(optimizer)

    @staticmethod
    def parameter_settings(parameters: Sequence[Tensor]) -> list[ParameterSettings] | None:
        settings = list(map(settings_of, parameters))
        return settings if any(each is not _UNSET for each in settings) else None

    def needs_sparse_gradients(self) -> bool:
        return any(self._option(group, "lazy_mode") for group in self._param_groups())

    def parameters(self) -> list[Tensor]:
        return [each for group in self._param_groups() for each in group["params"]]

    def rate(self) -> float | None:
        return float(self.optimizer.get_lr() * self._param_groups()[0].get("learning_rate", 1))

    def groups(self) -> list[WeightGroup]:
        optimizer = self.optimizer
        if type(optimizer) not in _KNOWN:  # a subclass may override any part of the update
            raise OtherAlgorithmError("it is not Paddle's own AdamW, Adam, SGD or Momentum")
        if "step" in vars(optimizer):
            raise OtherAlgorithmError("its step was replaced")
        for flag in ("amsgrad", "use_multi_tensor", "use_lowprecision_moment"):
            if getattr(optimizer, f"_{flag}", None):
                raise OtherAlgorithmError(f"it has {flag}=True")
        return [
            each
            for index, options in enumerate(self._param_groups())
            for group in self._by_decay(self._group(options, index))
            for each in group.divided(map(self._own_settings, group.parameters))
        ]

    def is_elementwise(self) -> bool:
        return self._is_one_of(_ELEMENTWISE, clips=[paddle.nn.ClipGradByValue])

    def is_by_parameter(self) -> bool:
        clips = paddle.nn.ClipGradByValue, paddle.nn.ClipGradByNorm
        return self._is_one_of([*_ELEMENTWISE, optim.Lamb], clips)

    def step(self, factor: float) -> None:
        rate = self.optimizer.get_lr()
        try:
            if factor != 1:
                self._set_rate(rate * factor)
            self.optimizer.step()
        finally:
            if factor != 1:
                self._set_rate(rate)

    def has_state(self) -> bool:
        return self._accumulators.exist()

    def states(self, moments: Sequence[str]) -> dict[int, OptimizerState]:
        return self._accumulators.states(self.groups(), moments)

    def set_states(self, moments: Sequence[str], states: Mapping[int, OptimizerState]) -> None:
        self._accumulators.set_states(self.groups(), moments, states)

    def clear_states(self) -> None:
        self._accumulators.replace({}, [])

    def state_dict(self) -> dict[Any, Any]:
        # Paddle's own keys hold the names that it numbers through as layers are made.
        if type(self.optimizer).state_dict is not optim.Optimizer.state_dict:
            raise SetupError(f"{self.name} overrides state_dict, so polymp cannot find its state.")
        return self._accumulators.by_index(self.parameters())

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._accumulators.replace(state, self.parameters())

    def settings(self) -> list[dict[str, Any]]:
        if scheduler := self._scheduler():
            return [{"scheduler": [type(scheduler).__name__, scheduler.state_dict()]}]
        return [{"lr": self.optimizer.get_lr()}]

    def set_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        (given,), scheduler = settings, self._scheduler()
        kind, state = given.get("scheduler", (None, None))
        if scheduler and kind == type(scheduler).__name__:
            scheduler.set_state_dict(state)
        elif not scheduler and "lr" in given:
            self.optimizer.set_lr(given["lr"])

    def _scheduler(self) -> Any:
        rate = self.optimizer._learning_rate
        return rate if isinstance(rate, optim.lr.LRScheduler) else None

    def _set_rate(self, rate: float) -> None:
        if scheduler := self._scheduler():
            scheduler.last_lr = rate
        else:
            self.optimizer.set_lr(rate)

    def _param_groups(self) -> list[dict[str, Any]]:
        groups = self.optimizer._param_groups
        if groups and isinstance(groups[0], dict):
            return list(groups)
        return [{"params": groups, "grad_clip": self.optimizer._grad_clip}]

    def _option(self, group: Mapping[str, Any], key: str) -> Any:
        """A group's setting. With groups, the optimizer's attribute has that of the last one."""
        optimizer = self.optimizer
        if optimizer._param_groups is optimizer._parameter_list:
            return getattr(optimizer, f"_{key}", None)
        return group.get(key, optimizer._default_dict.get(key))

    def _group(self, options: Mapping[str, Any], index: int) -> WeightGroup:
        """One of its groups, before the parameters' own settings. Those have the group's rate."""

        def number(key: str) -> float:
            return float(self._option(options, key))

        optimizer, kind = self.optimizer, type(self.optimizer)
        parameters, lr = tuple(options["params"]), float(optimizer.get_lr())
        l1, l2 = _penalty(optimizer.regularization) or (0.0, 0.0)
        if kind is optim.SGD:
            group = WeightGroup(parameters, SGD(), lr, l2, l1)
        elif kind is optim.Momentum:
            if number("rescale_grad") != 1 or not 0 <= number("momentum") < 1:
                raise OtherAlgorithmError("it has rescale_grad, or a momentum outside [0, 1)")
            nesterov = bool(number("use_nesterov") and number("momentum"))
            sgd = SGD(momentum=number("momentum"), nesterov=nesterov)
            group = WeightGroup(parameters, sgd, lr, l2 + number("regularization_coeff"), l1)
        else:
            adamw = AdamW(betas=(number("beta1"), number("beta2")), eps=number("epsilon"))
            decay = number("weight_decay") if kind is optim.AdamW else 0.0
            group = WeightGroup(parameters, adamw, lr, decay, l1, l2)
        return replace(group, clipping=_clipping(options["grad_clip"], index))

    def _by_decay(self, group: WeightGroup) -> list[WeightGroup]:
        """Set apart the parameters that AdamW's `apply_decay_param_fun` exempts."""
        if (decays := getattr(self.optimizer, "_apply_decay_param_fun", None)) is None:
            return [group]
        parameters: Sequence[paddle.Tensor] = group.parameters
        chosen = tuple(each for each in parameters if decays(each.name))
        exempt = tuple(each for each in parameters if not decays(each.name))
        return [
            replace(group, parameters=chosen),
            replace(group, parameters=exempt, weight_decay=0.0),
        ]

    def _own_settings(self, parameter: Tensor) -> ParameterSettings:
        own, ratio = settings_of(parameter), getattr(self.optimizer, "_lr_ratio", None)
        return replace(own, lr_factor=own.lr_factor * ratio(parameter)) if ratio else own

    def _is_one_of(self, kinds: Sequence[type], clips: Sequence[type]) -> bool:
        """Whether it is of one of these classes, and clips only in one of these ways."""
        used = {type(group["grad_clip"]) for group in self._param_groups()} - {type(None)}
        is_stock = type(self.optimizer) in kinds and "step" not in vars(self.optimizer)
        return is_stock and used <= set(clips)


def settings_of(parameter: Any) -> ParameterSettings:
    """What the parameter has from its `ParamAttr`, or from the group of an optimizer."""
    factor = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1)
    penalty = _penalty(getattr(parameter, "regularizer", None))
    is_clipped = getattr(parameter, "need_clip", True) is not False
    if factor == 1 and penalty is None and is_clipped:
        return _UNSET
    return ParameterSettings(float(factor), penalty, is_clipped)


def _penalty(regularizer: Any) -> tuple[float, float] | None:
    """A regularizer's L1 and L2 coefficients."""
    if regularizer is None:
        return None
    if type(regularizer) not in (L1Decay, L2Decay):
        kind = type(regularizer).__name__
        raise SetupError(f"A regularizer is a {kind}. Use L1Decay or L2Decay, or add to the loss.")
    coefficient = float(regularizer._coeff)
    return (coefficient, 0.0) if isinstance(regularizer, L1Decay) else (0.0, coefficient)


def _clipping(clip: Any, group: int) -> Clipping | None:
    if clip is None:
        return None
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:  # despite its name, within each group
        return Clipping("joint norm", clip.clip_norm, scope=group)
    if type(clip) is paddle.nn.ClipGradByNorm:
        return Clipping("own norm", clip.clip_norm)
    if type(clip) is paddle.nn.ClipGradByValue:
        return Clipping("value", clip.max, clip.min)
    raise OtherAlgorithmError(f"its grad_clip is a {type(clip).__name__}")
