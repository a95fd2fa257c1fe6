"""Composition with Hydra, its overrides and flags, and the keys of its plugins."""
