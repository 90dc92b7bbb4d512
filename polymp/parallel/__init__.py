"""Spreading a model and its gradients over ranks: the all-reduce buffer, ZeRO and pipelines."""
