"""Reads result files, and merges them."""
