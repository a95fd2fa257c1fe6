"""What a job is started with: its arguments, variables, config file and folder."""
