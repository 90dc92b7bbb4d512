"""Checking a trainer's arguments, and working out what they mean on this backend and device."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from polymp import registry
from polymp.distributed.mesh import Mesh
from polymp.engine.auto_parallel import AutoParallel
from polymp.engine.compiling.choice import default_layers, named_layers
from polymp.engine.job import CompileSettings
from polymp.errors import SetupError, UnsupportedError, check_choice, check_integer, check_number
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native.roles import Roles
from polymp.precision.loss_scale import LossScaler

LayerSetting: TypeAlias = "bool | LayerChoice | Iterable[LayerChoice]"

_TYPES: dict[str, tuple[Any, str]] = {
    "loss_fn": (Callable, "a function of the model and a batch"),
    "function": (Callable, "a function of the model and a batch"),
    "count_fn": (Callable | None, "a function of a batch"),
    "loss_scale": (bool | LossScaler | None, "a bool or a LossScaler"),
    "auto_parallel": (bool | AutoParallel, "a bool or an AutoParallel"),
    "replay": (bool | None, "True, False or None"),
    "same_dropout": (bool, "True or False"),
    "compile": (bool | str | type | Iterable | Callable, 'a bool, "auto" or layers'),
}


def check_types(**arguments: object) -> None:
    for name, value in arguments.items():
        allowed, wanted = _TYPES[name]
        if not isinstance(value, allowed):
            raise SetupError(f"{name} is a {type(value).__name__}; it must be {wanted}.")


def check_ranges(zero: int, micro_batch_size: int | None, max_grad_norm: float | None) -> None:
    check_integer("zero", zero, 0)
    check_choice("zero", zero, range(4))
    if micro_batch_size is not None:
        check_integer("micro_batch_size", micro_batch_size)
    if max_grad_norm is not None:
        check_number("max_grad_norm", max_grad_norm, bounds="()")


def require_features(device: str, **needed: object) -> None:
    """Refuse each needed feature that the backend declares as unsupported."""
    for feature, is_needed in needed.items():
        if is_needed:
            registry.require(feature, device)


def loss_scaler(loss_scale: bool | LossScaler | None, precision: str) -> LossScaler | None:
    if isinstance(loss_scale, LossScaler):
        return loss_scale
    return LossScaler() if (precision == "fp16" if loss_scale is None else loss_scale) else None


def required_engine(
    engine: str | None, compile: LayerSetting, auto_parallel: bool, fp8_reduce: bool, device: str
) -> str | None:
    """The engine that the arguments insist on; None if either will do."""
    check_choice("engine", engine, ("graph", "eager", None))
    compiles = _insists(compile)
    require_features(device, auto_parallel=auto_parallel, compile=compiles, fp8_reduce=fp8_reduce)
    needs_graph = {"auto_parallel": auto_parallel, "compile": compiles and has_graph(device)}
    for setting in filter(needs_graph.get, needs_graph):
        check_choice(f"With {setting}, engine", engine or "graph", ["graph"])
        engine = "graph"
    if fp8_reduce:
        if engine == "graph":
            reason = registry.capability("fp8_reduce", device).reason
            raise UnsupportedError(f"fp8_reduce does not go with a graph. {reason}")
        engine = "eager"
    require_features(device, graph=engine == "graph")
    return engine


def compile_with_same_dropout(
    compile: LayerSetting, replay: bool | None, device: str
) -> LayerSetting:
    """A graph takes the masks' keys as an input. A compiled block or a replay would fix them."""
    if has_graph(device):
        return compile
    if _insists(compile) or replay:
        setting = "replay" if replay else "compile"
        raise SetupError(f"same_dropout is True, which needs eager steps. Leave {setting}= out.")
    return False


def has_graph(device: str) -> bool:
    return registry.capability("graph", device).support != "unsupported"


def compile_settings(
    roles: Roles,
    compile: LayerSetting,
    replay: bool | None,
    recomputed: Mapping[str, Module],
    zero: int,
    mesh: Mesh,
) -> CompileSettings:
    """What the eager engine compiles and replays. A graph engine compiles everything anyway."""
    require_features(mesh.device, replay=replay)
    if replay and mesh.world_size > 1:
        raise SetupError(f"replay is True, but it needs one rank and there are {mesh.world_size}.")
    insists = _insists(compile)
    # "Limited" means that it works there, but is not known to pay.
    pays = compile == "auto" and registry.capability("compile", mesh.device).support == "native"
    layers: dict[str, Module] = {}
    if compile is True or pays:
        runs_whole = mesh.pp_size == 1 and (zero < 3 or mesh.dp_size == 1)
        layers = default_layers(roles, recomputed, runs_whole)
    elif insists:
        layers = named_layers(roles.model, compile, recomputed)  # type: ignore[arg-type]
    if has_graph(mesh.device) or not (insists or layers or replay):
        return CompileSettings()
    if not (where := registry.selected().compiler):
        raise SetupError(f"The {registry.selected().name} backend names no compiler in its spec.")
    if insists and not layers:
        raise SetupError("compile is True, but the model has no layer that can be compiled.")
    can_replay = registry.capability("replay", mesh.device).support != "unsupported"
    if replay is None and not (insists and can_replay and mesh.world_size == 1):
        replay = False
    return CompileSettings(pkgutil.resolve_name(where)(), layers, insists, replay)


def _insists(compile: LayerSetting) -> bool:
    return compile is not False and compile != "auto"
