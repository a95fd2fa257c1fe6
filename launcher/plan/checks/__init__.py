"""Refusals that span a run's sections."""
