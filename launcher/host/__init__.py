"""What happens beside a results folder, on this machine or over ssh: check, decide, submit, advance and query."""
