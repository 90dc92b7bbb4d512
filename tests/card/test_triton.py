"""Inductor builds a Llama's real kernels for an H100. It needs a CUDA build of PyTorch.

No kernel can be launched, so the values still come from the traced operators.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
from card_samples import tokens
from test_steps import llama_trainer, packed
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

pytestmark = pytest.mark.triton

# These would time kernels, load them, or expect Inductor's own strides of the traced operators.
WITHOUT_A_DRIVER = {
    "shape_padding": False,
    "use_static_cuda_launcher": False,
    "comprehensive_padding": False,
    "compile_threads": 1,
    "force_disable_caches": True,
}


def built_but_traced(graph, inputs, **settings):
    traced = boxed_nop(copy.deepcopy(graph), inputs)
    built = compile_fx.compile_fx_inner(graph, inputs, **settings)
    built.current_callable = traced
    return built


def building(function, options, **settings):
    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, built_but_traced, options)

    return torch._dynamo.optimize(backend, nopython=True, dynamic=settings["dynamic"])(function)


@pytest.fixture
def kernels(monkeypatch):
    """Each built kernel's stages of assembly, by name."""
    import triton

    built, h100 = {}, triton.backends.compiler.GPUTarget("cuda", 90, 32)

    def build(kernel, *_, **__):
        built[kernel.fn.__name__] = kernel._precompile_config(kernel.configs[0]).kernel.asm

    driver = SimpleNamespace(get_current_target=lambda: h100, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(
        CudaInterface.Worker, "get_device_properties", torch.cuda.get_device_properties
    )
    monkeypatch.setattr(CachingAutotuner, "precompile", build)
    monkeypatch.setattr(torch, "compile", building)
    with config.patch(WITHOUT_A_DRIVER):
        yield built


@pytest.mark.parametrize(("precision", "instruction"), [("bf16", "bf16"), ("fp8", "e4m3")])
def test_inductor_builds_the_llamas_kernels(kernels, precision, instruction):
    trainer = llama_trainer(precision=precision, compile=True, replay=False)
    loss = trainer.step(packed(tokens(1))).loss
    assert loss == pytest.approx(llama_trainer().step(packed(tokens(1))).loss, rel=5e-3)
    assert len(trainer.plan()["compiled"]) == 2
    print(f"{len(kernels)} kernels with PyTorch {torch.__version__}")
    assert all(each["cubin"] and ".target sm_90" in each["ptx"] for each in kernels.values())
    assert any(instruction in each["ptx"] for each in kernels.values())
