"""Measuring what was paired against its tolerance."""
