"""Low-rank adapters: adding them to a model, merging them, and their files."""
