"""FP8: the recipe, each tensor's scaling record, the flat state, and the linear layers."""
