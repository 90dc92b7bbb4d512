"""Handling a framework's own tensors and modules, through the backend's primitives."""
