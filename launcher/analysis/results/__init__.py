"""Runs compared in tables and plots."""
