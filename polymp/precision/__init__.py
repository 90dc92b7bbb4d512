"""Half precision: casting, the wrapper and the loss scale."""
