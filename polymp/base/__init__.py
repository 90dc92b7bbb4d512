"""Base classes for backends, which implement what can be written once."""
