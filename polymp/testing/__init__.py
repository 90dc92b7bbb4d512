"""Testing that a module does the same on every backend. This process needs no framework."""

from polymp.testing.asserting import assert_same

__all__ = ["assert_same"]
