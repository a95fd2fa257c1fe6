"""Hydra's sweepers and launchers in a launch, and studies that pick points from results."""
