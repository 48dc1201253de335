"""Child processes that can be killed whole, and the ranks of a distributed job."""
