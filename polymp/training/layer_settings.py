"""The arguments of a trainer that choose layers, and so are read again when those change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from polymp.distributed.mesh import Mesh
from polymp.engine.recompute import layers_to_recompute
from polymp.interfaces.types import Module
from polymp.native.roles import Roles
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.policy import Policy
from polymp.precision.casting import Casting
from polymp.training.settings import LayerSetting, compile_settings


@dataclass
class LayerSettings:
    policy: Policy
    keep_fp32: Any
    fp8: FP8 | None
    cast_inputs: bool
    recompute: LayerSetting
    compile: LayerSetting
    replay: bool | None

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(choices := getattr(self, field.name), Iterator):
                setattr(self, field.name, list(choices))

    def job_fields(self, model: Module, zero: int, mesh: Mesh) -> dict[str, Any]:
        """Return the fields of a `Job` that follow from these settings and the model's layers."""
        roles = Roles(model)
        recomputed = layers_to_recompute(roles, self.recompute)
        compiling = compile_settings(roles, self.compile, self.replay, recomputed, zero, mesh)
        casting = Casting(
            roles,
            self.policy,
            self.keep_fp32,
            recipe=self.fp8,
            fresh_records=True,
            cast_inputs=self.cast_inputs,
        )
        return {"roles": roles, "recompute": recomputed, "compiling": compiling, "casting": casting}
