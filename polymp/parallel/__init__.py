"""Ranks, their collectives, and the ways to spread a model and its gradients over them."""
