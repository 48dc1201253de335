"""Crash states derived from a record of the program's system calls. Needs no privileges."""
