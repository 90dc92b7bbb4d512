"""A model's tensors under names and shapes that are the same on every backend."""
