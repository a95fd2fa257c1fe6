"""`launcher rehearse`: start a job, stop it, resume it, and say whether work would be lost."""
