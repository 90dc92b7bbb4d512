"""Paddle's tracer. It runs a model's own Python on a static graph, and lowers that with `pir`."""
