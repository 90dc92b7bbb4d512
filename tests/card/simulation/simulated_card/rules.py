"""What CUDA refuses and a CPU accepts, and which calls make the host wait."""

import torch

from simulated_card import state

READS_VALUES = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
}
INDEXING = {"index", "_index_put_impl_"}
FLOATS_ONLY = {
    *("mm", "bmm", "addmm", "baddbmm", "addmv", "dot", "convolution"),
    *("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
}
HALF = torch.float16, torch.bfloat16


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def wait():
    if state.capture:
        state.capture.is_void = True
    require(not state.capture, "CUDA error: operation not permitted when stream is capturing")
    require(not state.forbids_waits, "called a synchronizing CUDA operation")


def read():
    wait()
    state.reads += 1


def check(name, args, tensors):
    if name == "copy_":
        return check_copy(*args)
    if name in INDEXING:  # PyTorch uploads indices by itself
        indices = [each for each in args[1] if each is not None]
        if any(each.is_cuda and each.dtype == torch.bool for each in indices):
            read()
        elif any(each.is_cpu and each.ndim for each in indices):
            wait()
        tensors = [each for each in tensors if not any(each is index for index in indices)]
    # Most kernels take a CPU's scalar by value.
    devices = {t.device for t in tensors if t.is_cuda or t.ndim or name.startswith("_fused")}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {devices}")
    if name in READS_VALUES:
        read()
    if name in FLOATS_ONLY and not tensors[0].is_floating_point():
        raise NotImplementedError(f"{name} is not implemented on CUDA for {tensors[0].dtype}")
    return BY_KERNEL[name](*args) if name in BY_KERNEL else None


def check_copy(target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda:
        return
    require(
        not state.capture,
        "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor "
        "is pinned.",
    )
    if source.is_cuda:
        read()
    elif not non_blocking:
        wait()


def check_fp8_product(a, b, *others):
    require(state.capability >= (8, 9), "_scaled_mm needs compute capability 8.9")
    sizes = *b.shape, a.data_ptr(), b.data_ptr()
    require(not any(size % 16 for size in sizes), "_scaled_mm needs an alignment of 16")
    require(a.stride(1) == b.stride(0) == 1, "_scaled_mm needs row-major times column-major")
    require({a.dtype, b.dtype} != {torch.float8_e5m2}, "_scaled_mm cannot multiply two E5M2s")
    require({scale.dtype for scale in others[:2]} == {torch.float32}, "Scales must be float32")


def check_fused_adamw(weights, gradients, means, variances, *_):
    for tensors in zip(weights, gradients, means, variances, strict=True):
        forms = {(each.dtype, each.shape, each.stride()) for each in tensors}
        require(len(forms) == 1, f"Fused AdamW needs one dtype and layout, but got {forms}")


def check_sequences(query, key, value, bounds):
    require(query.dtype == key.dtype == value.dtype, "Attention needs one dtype")
    require(query.shape[-1] % 8 == 0, "A head's width must be a multiple of 8")
    require({x.stride(-1) for x in (query, key, value)} == {1}, "A head must be contiguous")
    require(bounds.dtype == torch.int32, "Cumulative lengths must be int32")


def check_flash_attention(query, key, value, bounds, *_):
    check_sequences(query, key, value, bounds)
    require(state.capability >= (8, 0), "FlashAttention needs compute capability 8.0")
    require(query.dtype in HALF, "FlashAttention needs half precision")


def check_efficient_attention(query, key, value, _bias, bounds, *_):
    check_sequences(query, key, value, bounds)
    require(query.shape[2] == key.shape[2], "This kernel takes no grouped heads")
    require(
        query.dtype != torch.bfloat16 or state.capability >= (8, 0), "This card has no bf16 kernel"
    )


BY_KERNEL = {
    "_scaled_mm": check_fp8_product,
    "_fused_adamw_": check_fused_adamw,
    "_flash_attention_forward": check_flash_attention,
    "_efficient_attention_forward": check_efficient_attention,
}
