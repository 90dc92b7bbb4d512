"""Compiling layers inside the eager engine, and checking that they compute what they did."""
