"""Thin wrappers for the Linux interfaces that Python lacks."""
