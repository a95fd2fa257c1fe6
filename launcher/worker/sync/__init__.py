"""An attempt's traffic with its store."""
