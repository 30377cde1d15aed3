"""Discrepancy and its minimization, for one source and one target."""
