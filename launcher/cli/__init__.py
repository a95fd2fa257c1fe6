"""The command line: its commands, and all printing."""
