"""Number formats, and the precision that operators compute in."""
