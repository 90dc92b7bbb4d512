"""polymp's PyTorch backend. This module describes it without importing PyTorch."""

from polymp.interfaces.backend import BackendSpec
from polymp_torch.capabilities import capabilities

SPEC = BackendSpec(
    name="torch",
    aliases=("pytorch",),
    framework="torch",
    implementation="polymp_torch.backend:TorchBackend",
    capabilities=capabilities,
    install_hint='In polymp\'s folder, run: pip install ".[torch]"',
    priority=1,
    server_libraries=("libtorch_cpu.so",),
    compiler="polymp_torch.compiler:TorchCompiler",
    weight_format="polymp_torch.files:TorchFormat",
    weight_deferral="polymp_torch.private_deferring:deferring_native_weights",
    tracer="polymp_torch.capture.tracer:TorchTracer",
)
