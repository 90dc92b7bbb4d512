"""Text and tokens for the language-model commands."""
