"""Data mixtures as written, and as drawn."""
