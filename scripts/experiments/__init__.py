"""The experiments of both papers, on the public API. docs/experiments.md has the results."""
