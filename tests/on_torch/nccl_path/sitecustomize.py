"""With this folder on PYTHONPATH, CPU ranks make the calls that NCCL would get, over gloo."""

from polymp_torch import runtime

runtime.GlooTransport = runtime.TorchTransport
