"""Probes try a strategy that has passed its control run, and find further scenarios and warnings."""
