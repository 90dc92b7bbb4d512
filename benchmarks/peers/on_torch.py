"""PyTorch's tools. Each uses fused AdamW and, like polymp, sums gradients in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Replicate

from peers import Step, Work
from peers.llama import Dialect, plain_llama, weights_of

_DDP = {"gradient_as_bucket_view": True, "static_graph": True}


def plain(work: Work) -> Step:
    return _loop(llama_on_device(work), work)


def ddp(work: Work) -> Step:
    return _loop(nn.parallel.DistributedDataParallel(llama_on_device(work), **_DDP), work)


def accelerate(work: Work) -> Step:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=work.device == "cpu",
        mixed_precision="bf16" if work.precision == "bf16" else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(**_DDP)],
    )
    model = llama_on_device(work)
    model, optimizer = accelerator.prepare(model, _optimizer(model, work))

    def step(batch: Any) -> float:
        loss = model(*batch_tensors(batch, work))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def fsdp2(work: Work, reshards: bool = False) -> Step:
    model, mesh = llama_on_device(work), _mesh(work)
    dtype = torch.bfloat16 if work.precision == "bf16" else None
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
    return _loop(model, work)


def fsdp2_resharding(work: Work) -> Step:
    """It frees the weights between the two passes, as ZeRO 3 does."""
    return fsdp2(work, reshards=True)


def dtensor(work: Work) -> Step:
    plan = {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
        **{f"layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        "layers.*.self_attn.o_proj": RowwiseParallel(),
        "layers.*.mlp.down_proj": RowwiseParallel(),
    }
    return _loop(parallelize_module(llama_on_device(work), _mesh(work), plan), work)


def _mesh(work: Work) -> Any:
    return init_device_mesh(work.device.partition(":")[0], (work.ranks,))


def _attention(*parts: Any) -> Any:
    query, key, value = (part.transpose(1, 2) for part in parts)
    options = {"is_causal": True, "enable_gqa": key.shape[1] != query.shape[1]}
    return nn.functional.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)


def llama_on_device(work: Work) -> Any:
    dialect = Dialect(
        torch,
        nn.Module,
        nn.ModuleList,
        linear=lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False),
        norm=nn.RMSNorm,
        tensor=lambda array: torch.tensor(array, device=work.device),
        attention=_attention,
    )
    model = plain_llama(dialect, work)
    model.load_state_dict({name: torch.tensor(each) for name, each in weights_of(work).items()})
    return model.to(work.device)


def _optimizer(model: Any, work: Work) -> Any:
    """The fused kernel does not take plain tensors and DTensors in one group."""
    kinds: dict[type, list[Any]] = {}
    for parameter in model.parameters():
        kinds.setdefault(type(parameter), []).append(parameter)
    return torch.optim.AdamW([{"params": each} for each in kinds.values()], work.lr, fused=True)


def batch_tensors(batch: Any, work: Work) -> list[Any]:
    return [torch.tensor(batch[key], device=work.device) for key in ("tokens", "targets")]


def _loop(model: Any, work: Work) -> Step:
    optimizer, kind = _optimizer(model, work), work.device.partition(":")[0]

    def step(batch: Any) -> float:
        with torch.autocast(kind, torch.bfloat16, enabled=work.precision == "bf16"):
            loss = model(*batch_tensors(batch, work))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step
