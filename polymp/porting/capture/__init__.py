"""Capturing a native model as a program that runs on every backend.

For each mode, the backend's `Tracer` records the model as functions of `polymp.ops`. `splitting`
gives each call of a layer its own body, `assembling` merges the modes into one program, `trials`
finds the calls that it covers, and `verifying` holds it to the original.
"""
