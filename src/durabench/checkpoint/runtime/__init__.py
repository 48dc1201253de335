"""Sharing a process with a training job: threads, the GIL, the garbage collector and the exit."""
