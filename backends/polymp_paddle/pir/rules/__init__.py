"""Rules that write a PIR operator with `polymp.ops`, and keep Paddle's meaning where it differs."""

from polymp_paddle.pir.rules import creation, elementwise, images, indexing, layers, shapes
from polymp_paddle.pir.rules.table import RULES, apply

__all__ = ["RULES", "apply", "creation", "elementwise", "images", "indexing", "layers", "shapes"]
