"""The neutral checkpoint, whose format docs/checkpoints.md describes."""
