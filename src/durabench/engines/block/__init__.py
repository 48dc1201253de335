"""Power cuts under a real filesystem, by replaying its block writes.

Loses: any write that no completed flush covers, whole or in 4 KiB parts.
Leaves out: drives that acknowledge a flush they never did, or damage what they were not writing.
"""
