"""Tells which line of the user's own code a writer's thread is running."""

from durabench.records.schema import SourceLine


def source_of(thread_id: int) -> SourceLine | None:
    """Return the line of a thread that waits in a system call, in a process forked from this one."""
    return None
