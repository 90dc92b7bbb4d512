"""Turning Paddle's static graphs, which it calls PIR, into functions of `polymp.ops`.

A graph comes from a live model or from a saved one. Nothing here imports Paddle.
"""
