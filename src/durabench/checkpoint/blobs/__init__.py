"""Blobs: named tensors and strings in one file. Users import them from ``durabench.blobs``."""
