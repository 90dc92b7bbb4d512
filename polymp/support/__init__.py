"""Helpers that know nothing of training: nested containers, files and lazy imports."""
