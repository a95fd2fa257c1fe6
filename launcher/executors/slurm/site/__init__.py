"""What a Slurm cluster has and allows."""
