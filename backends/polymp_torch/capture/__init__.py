"""Capturing a PyTorch model as a program that runs on every backend.

For each mode, `exporting` records the model with `torch.export`, and `lowering` turns its ATen
operators into functions of `polymp.ops`. `splitting` gives each call of a layer its own body,
`assembling` merges the two modes into one program, and `verifying` holds that to the original.
"""
