import pytest
import torch


@pytest.fixture
def without_kernels():
    """Trace and partition as Inductor does, but skip its C++, which takes seconds a program."""
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
        yield
