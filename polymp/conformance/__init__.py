"""The tests that every backend must pass: `polymp conformance`.

Each is written once. It runs on a pool of ranks, with the backend that POLYMP_BACKEND selects.
"""
