"""Reads the arguments of a system call whose thread is stopped.

The arguments are addresses and descriptors that mean something only inside that thread. ``/proc``
shows its memory, its open files and its working directory, so nothing has to be tracked or imitated.
"""

import ctypes
import os
import re
import sys
from dataclasses import dataclass

from durabench.system.linux.libc import AT_FDCWD
from durabench.system.syscalls.table import Operand, Syscall

WORD_BYTES = 8

_PATH_MAX = 4096
#: Enough of a file in ``/proc/PID/fdinfo`` to hold its first two lines.
_FDINFO_BYTES = 256
#: The start of a path that leads somewhere else for each process that uses it.
_OWN_PROC = re.compile(r"^(?:/proc/(?:thread-)?self|/dev(?=/fd/))(?=/)")


@dataclass(frozen=True)
class StoppedCall:
    """A system call at which a thread is stopped. Read it only while the thread stays stopped."""

    thread_id: int
    syscall: Syscall
    arguments: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.syscall.name

    def word(self, address: int) -> int:
        """Return the 64-bit integer at an address in the thread's memory."""
        return int.from_bytes(self.memory(address, WORD_BYTES), sys.byteorder)

    def words(self, address: int, count: int) -> list[int]:
        """Return so many 64-bit integers from an address on, or as many as can be read."""
        data = self.memory(address, count * WORD_BYTES)
        starts = range(0, len(data), WORD_BYTES)
        return [int.from_bytes(data[start : start + WORD_BYTES], sys.byteorder) for start in starts]

    def descriptor_path(self, number: int) -> str:
        """Return the link in ``/proc`` that leads to one of the thread's open files."""
        if number == AT_FDCWD:
            return f"/proc/{self.thread_id}/cwd"
        return f"/proc/{self.thread_id}/fd/{number}"

    def path(self, operand: Operand) -> str:
        """Return a path that leads this process to the file that the operand names.

        The path is not resolved, and may lead through links in ``/proc``.
        """
        base = self.descriptor_path(self._descriptor(operand))
        if operand.path is None:
            return base
        text = self.memory(self.arguments[operand.path], _PATH_MAX).partition(b"\0")[0]
        name = _OWN_PROC.sub(f"/proc/{self.thread_id}", os.fsdecode(text))
        return os.path.join(base, name) if name else base

    def first_path(self) -> str:
        """Return the ``path`` of the first operand, which for most calls is the only one."""
        return self.path(self.syscall.operands[0])

    def position_and_flags(self, number: int | None = None) -> tuple[int, int]:
        """Return the file position and the open flags of a descriptor: by default, the call's own."""
        if number is None:
            number = self._descriptor(self.syscall.operands[0])
        with open(f"/proc/{self.thread_id}/fdinfo/{number}", "rb", buffering=0) as info:
            _, position, _, flags, *_ = info.read(_FDINFO_BYTES).split()
        return int(position), int(flags, 8)

    def mapped_file(self, address: int) -> str | None:
        """Return the path of the file that the thread has mapped at an address, if there is one."""
        with open(f"/proc/{self.thread_id}/maps", errors="surrogateescape") as maps:
            for line in maps:
                addresses, _, _, _, _, *name = line.rstrip("\n").split(maxsplit=5)
                start, end = (int(part, 16) for part in addresses.split("-"))
                if name and start <= address < end:
                    return name[0]
        return None

    def _descriptor(self, operand: Operand) -> int:
        if operand.descriptor is None:
            return AT_FDCWD
        # The register has 64 bits, and the kernel reads the low 32 as a signed number.
        return ctypes.c_int(self.arguments[operand.descriptor]).value

    def memory(self, address: int, size_bytes: int) -> bytes:
        """Read the thread's memory. A bad address gives no bytes: the kernel will fail the call."""
        with open(f"/proc/{self.thread_id}/mem", "rb", buffering=0) as memory:
            try:
                return os.pread(memory.fileno(), size_bytes, address)
            except (OSError, OverflowError):
                return b""


def resolve_parent(path: str) -> str:
    """Resolve all of a path but its last name, as ``rename`` and ``unlink`` do."""
    parent, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(parent), name)
