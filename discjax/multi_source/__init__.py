"""Renyi divergences, mixture searches and combining rules, for several sources."""
