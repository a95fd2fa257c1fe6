"""Compare runs' results, fit data mixtures to them, and lay out reports."""
