"""Finding out which layers and weights of two traces belong together."""
