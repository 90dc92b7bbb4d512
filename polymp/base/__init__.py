"""The base classes that backends derive from, with the code that they can share."""
