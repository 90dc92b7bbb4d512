"""The trainer, its eager engine, and what configures them."""
