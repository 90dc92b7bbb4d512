"""`Trainer`, the public front of the engines."""
