"""Plan the children of stages: those of the `stages` group, and those that follow runs which exist."""
