"""Interprets the arguments of opens, writes and clones, which each form of the call passes its own way."""

import os
from typing import NamedTuple

from durabench.system.syscalls.stopped import WORD_BYTES, StoppedCall

#: The ``ioctl`` requests that make a file share another's data: all of it, or a range.
FICLONE, FICLONERANGE = 0x40049409, 0x4020940D
#: ``O_TMPFILE`` without the ``O_DIRECTORY`` bit that is part of it.
O_UNNAMED = 0o20000000
#: The flags with which an open by itself can create or empty a file.
CHANGING_OPEN = os.O_CREAT | os.O_TRUNC | O_UNNAMED
CREATING_OPEN = os.O_CREAT | O_UNNAMED
#: An open with none of these flags only reads.
OPEN_TO_CHANGE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_RWF_DSYNC, _RWF_SYNC, _RWF_APPEND, _RWF_NOAPPEND = 0x2, 0x4, 0x10, 0x20
#: An offset of -1, which tells ``pwritev2`` to use the file position.
_NO_OFFSET = 2**64 - 1
_IOCTL_REQUEST_MASK = 0xFFFFFFFF
#: The kernel refuses a write of more buffers than this.
_MOST_BUFFERS = 1024


class WriteTarget(NamedTuple):
    """Where a write will land, and whether it flushes its own data before it returns."""

    offset_bytes: int
    synchronous: bool


def open_flags(call: StoppedCall) -> int:
    """Return the flags of any call in the ``open`` family."""
    if call.syscall.flags_argument is not None:
        return call.arguments[call.syscall.flags_argument]
    if call.name == "creat":
        return os.O_CREAT | os.O_TRUNC
    # openat2 takes the address of a structure that starts with the flags.
    return call.word(call.arguments[2])


def write_target(call: StoppedCall, file_size_bytes: int) -> WriteTarget:
    """Work out what any call in the ``write`` family will do to a file of this size."""
    offset_bytes, flags = call.position_and_flags()
    _, _, _, offset_argument, _, options_argument = call.arguments
    options = options_argument if call.name == "pwritev2" else 0
    if call.name.startswith("pwrite") and offset_argument != _NO_OFFSET:
        offset_bytes = offset_argument
    elif call.name in ("splice", "copy_file_range") and offset_argument:
        offset_bytes = call.word(offset_argument)
    if options & _RWF_APPEND or (flags & os.O_APPEND and not options & _RWF_NOAPPEND):
        offset_bytes = file_size_bytes
    synchronous = bool(flags & os.O_DSYNC or options & (_RWF_DSYNC | _RWF_SYNC))
    # Some filesystems copy by sharing extents, and then ignore O_SYNC.
    return WriteTarget(offset_bytes, synchronous and call.name != "copy_file_range")


def write_length_bytes(call: StoppedCall) -> int:
    """Return how many bytes any call in the ``write`` family asks to write."""
    if call.syscall.length_argument is not None:
        return call.arguments[call.syscall.length_argument]
    return sum(size_bytes for _, size_bytes in write_buffers(call))


def write_buffers(call: StoppedCall) -> list[tuple[int, int]]:
    """Return the address and the length of each buffer of a call that writes from memory."""
    _, address, count, *_ = call.arguments
    if call.syscall.length_argument is not None:
        return [(address, count)]
    # The others take an array of buffers, each as an address and a length.
    words = call.words(address, 2 * min(count, _MOST_BUFFERS))
    return list(zip(words[::2], words[1::2], strict=False))


def cloned_range(call: StoppedCall) -> tuple[int, int]:
    """Return the offset and the size, in bytes, of what a clone ``ioctl`` puts in its destination."""
    _, request, argument, *_ = call.arguments
    if request & _IOCTL_REQUEST_MASK == FICLONE:
        source, source_offset_bytes, size_bytes, offset_bytes = argument, 0, 0, 0
    else:
        fields = (call.word(argument + WORD_BYTES * index) for index in range(4))
        source, source_offset_bytes, size_bytes, offset_bytes = fields
    # A size of zero means the rest of the source.
    if not size_bytes:
        size_bytes = os.stat(call.descriptor_path(source)).st_size - source_offset_bytes
    return offset_bytes, size_bytes
