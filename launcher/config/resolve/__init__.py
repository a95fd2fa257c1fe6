"""What `${...}` means."""
