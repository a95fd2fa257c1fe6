"""A file for each command, with `make_parser()` and `main(argv)`."""
