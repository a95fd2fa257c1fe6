"""A file for each part of a RunSpec."""
