"""Checkpoints, on disk and in stores."""
