"""The dictionary of `Trainer.plan`."""

from __future__ import annotations

from typing import Any

from polymp import registry
from polymp.engine.contract import Engine
from polymp.engine.job import Job
from polymp.native import walking
from polymp.native.roles import LayerRole


def describe(job: Job, engine: Engine) -> dict[str, Any]:
    mesh, policy, report = job.mesh, job.casting.policy, engine.report()
    in_use = {
        job.precision: policy.is_half,
        "graph": engine.is_graph,
        "compile": bool(report.compiled) and not engine.is_graph,
        "replay": report.replayed,
        "tensor_parallel": mesh.tp_size > 1,
        "pipeline": mesh.pp_size > 1,
        "zero": job.zero > 0,
        "fp8_reduce": job.fp8_reduce and mesh.dp_size > 1,
        "recompute": bool(job.recompute),
        "auto_parallel": job.auto_parallel is not None,
    }
    support = {
        feature: registry.capability(feature, mesh.device).support
        for feature, used in in_use.items()
        if used
    }
    if policy.is_half:  # `emulate` may have overruled the table
        support[job.precision] = "emulated" if policy.products_emulated else "native"
    return {
        "backend": registry.backend().name,
        "engine": engine.name,
        "precision": job.precision,
        "emulated": policy.products_emulated,
        "dp": mesh.dp_size,
        "tp": mesh.tp_size,
        "sequence_parallel": mesh.sequence_parallel,
        "pp": mesh.pp_size,
        "zero": job.zero,
        "transport": mesh.world_group.transport,
        "stage_layers": job.stages.own_layers if mesh.pp_size > 1 else [],
        "recompute": list(job.recompute),
        "compiled": report.compiled,
        "replayed": report.replayed,
        "fp8_layers": len(job.casting.fp8.layers) if job.casting.fp8 else 0,
        "layers": {row.name: _describe_layer(job, row) for row in job.roles},
        "support": support,
        "weight_bytes": report.weight_bytes,
        "gradient_bytes": report.gradient_bytes,
        "optimizer_bytes": report.optimizer_bytes,
        "sent_bytes": round(report.traffic.bytes) if report.traffic else None,
        "collective_calls": report.traffic.calls if report.traffic else None,
    }


def _describe_layer(job: Job, row: LayerRole) -> dict[str, Any]:
    splits = walking.splits_of(row.layer) if job.mesh.tp_size > 1 else {}
    weights = walking.real_parameter_table(row.layer)
    return {
        "role": row.role,
        "precision": job.casting.precision_of(row.layer),
        "block": row.block,
        "split": {key: split.dim for key, split in splits.items() if weights.get(key) is not None}
        or None,
    }
