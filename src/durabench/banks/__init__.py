"""Banks: the test checkpoints that strategies save.

A bank is a dict of tensors whose bits are a function of a seed and a step number. So any loaded
state can be checked, and its step identified, without keeping a copy of what was saved. The values
at step 0 are generated, or come from a real checkpoint.
"""
