"""The steps that only some launches take. Each is imported when one does."""
