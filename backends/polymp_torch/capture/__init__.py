"""PyTorch's tracer.

`exporting` records a model with `torch.export`, and `lowering` turns its ATen operators into
functions of `polymp.ops`, by the `rules`.
"""
