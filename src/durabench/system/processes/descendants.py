"""Finds all that a child has started, without reading the details of every process on the machine."""

import os
from collections import defaultdict
from contextlib import suppress

import psutil


def descendants(child: int) -> list[int]:
    """Return the ids of the descendants of a child that leads a session and adopts orphans.

    No process can join a session that exists already. So either every process of a session descends
    from the child or none does, and its leader can answer for all.
    """
    if _newest_pid() == child:
        return []
    sessions: dict[int, list[int]] = defaultdict(list)
    for pid in psutil.pids():
        with suppress(OSError):
            sessions[os.getsid(pid)].append(pid)
    # Session 0 has the kernel's threads, and whatever entered this namespace from outside.
    inside = {0: False, os.getsid(0): False, child: True}
    session_of = {pid: session for session, members in sessions.items() for pid in members}

    def descends(session: int) -> bool:
        if session not in inside:
            inside[session] = False
            # The leader's parent is in another session. If the leader has gone, some member's is.
            members = [session] if session in session_of else sessions[session]
            inside[session] = any(descends(session_of.get(_parent(pid), 0)) for pid in members)
        return inside[session]

    return [pid for pid, session in session_of.items() if pid != child and descends(session)]


def _newest_pid() -> int | None:
    """Return the process id that the kernel gave out last, if it will say."""
    with suppress(OSError, ValueError), open("/proc/sys/kernel/ns_last_pid", "rb") as file:
        return int(file.read())
    return None


def _parent(pid: int) -> int:
    """Return the id of a process's parent, or -1 if the process has gone."""
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return -1
