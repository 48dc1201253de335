"""Watches a strategy save with no fault: its calls, what it leaves, and whether each step loads."""
