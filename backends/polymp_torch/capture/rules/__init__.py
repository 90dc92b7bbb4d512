"""Rules that write an ATen operator with `polymp.ops`.

An operator that `polymp.ops` has under the same name needs none. Nor does one that PyTorch can
decompose, unless the decomposition is slow, hard to read, or fixes a size.
"""

from polymp_torch.capture.rules import creation, elementwise, layers, shapes
from polymp_torch.capture.rules.table import RULES

__all__ = ["RULES", "creation", "elementwise", "layers", "shapes"]
