"""A job's processes: finding, signalling and watching them."""
