"""The numbers that a job reports."""
