"""Ranks and how they talk: the mesh, collectives and random streams."""
