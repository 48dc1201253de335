"""Finds the tensors of a real checkpoint, without running its pickle or reading their data.

``folders`` chooses the files that make up one checkpoint, and ``files`` hands each to the reader of
its format. Every reader returns ``StoredTensor``s, whose values are read only when a bank is built.
"""
