# @package _global_
# Apart from config.yaml, whose own overrides would silently beat those of a group file.
defaults:
  - override /hydra/launcher: by_executor
  - override /hydra/sweeper: planned
