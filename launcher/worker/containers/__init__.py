"""Running a job in a container."""
