"""What a job reads, fetched into a cache."""
