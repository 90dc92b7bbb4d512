"""Collectives through shared memory, for CPU ranks on one Linux host."""
