"""Getting a bare machine ready for a job."""
