"""Fetches the bytes of a write from where the stopped thread takes them, and never from its file."""

import os
import stat

from durabench.system.syscalls.arguments import write_buffers
from durabench.system.syscalls.stopped import StoppedCall

#: For each call that copies from a file, the positions of that file and of the address of its offset.
_SOURCES = {"sendfile": (1, 2), "copy_file_range": (0, 1), "splice": (0, 1)}


def bytes_to_write(call: StoppedCall) -> bytes | None:
    """Return what a call in the ``write`` family is about to write, or ``None`` if that is hidden."""
    if call.name not in _SOURCES:
        return b"".join(call.memory(*buffer) for buffer in write_buffers(call))
    number, address = (call.arguments[position] for position in _SOURCES[call.name])
    path = call.descriptor_path(number)
    status = os.stat(path)
    # To read from a pipe would take the bytes away from the thread.
    if not stat.S_ISREG(status.st_mode):
        return None
    offset_bytes = call.word(address) if address else call.position_and_flags(number)[0]
    assert call.syscall.length_argument is not None
    size_bytes = min(call.arguments[call.syscall.length_argument], status.st_size - offset_bytes)
    if size_bytes <= 0:
        return b""
    with open(path, "rb") as source:
        source.seek(offset_bytes)
        return source.read(size_bytes)
