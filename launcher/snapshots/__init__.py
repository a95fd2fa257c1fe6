"""Copies of the project's code: what goes in, where they are kept, and how a run is pointed at one."""
