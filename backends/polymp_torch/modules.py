"""PyTorch's modules."""

from __future__ import annotations

import torch

from polymp.base.modules import TorchLikeModules
from polymp_torch import private


class TorchModules(TorchLikeModules):
    def has_hooks(self, module: torch.nn.Module) -> bool:
        return private.has_global_hooks() or super().has_hooks(module)
