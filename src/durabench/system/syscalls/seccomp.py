"""Builds and installs a seccomp filter, which stops chosen system calls and lets all others run.

A filter is a small program in classic BPF that the kernel runs at every system call. Installing one
needs no privileges. It holds for every thread and child started afterwards, and cannot be removed.
"""

import ctypes
import errno
import platform
import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from durabench.system.linux.libc import LIBC, checked, set_process_option


class Stop(IntEnum):
    """Who is told of a stopped call. The values are the kernel's ``SECCOMP_RET_*``."""

    FOR_LISTENER = 0x7FC00000
    FOR_TRACER = 0x7FF00000


class Match(IntEnum):
    """How an argument is compared with a value. The values are BPF's jump instructions."""

    EQUALS = 0x15
    HAS_ANY_BIT = 0x45


class Condition(NamedTuple):
    """A test of the low 32 bits of one argument, which passes if any of the values matches."""

    argument: int
    match: Match
    values: tuple[int, ...]


class _Instruction(NamedTuple):
    """One BPF instruction (``struct sock_filter``). A jump skips that many instructions."""

    code: int
    value: int
    skip_if_true: int = 0
    skip_if_false: int = 0

    def packed(self) -> bytes:
        return struct.pack("HBBI", self.code, self.skip_if_true, self.skip_if_false, self.value)


#: For each processor, its ``AUDIT_ARCH_*`` value and the number of the ``seccomp`` call itself.
_PROCESSORS = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER, _FLAG_NEW_LISTENER = 1, 8
#: Once the listener has received a call, only a fatal signal ends its wait. It came with Linux 5.19.
_FLAG_WAIT_KILLABLE = 32

_LOAD, _RETURN = 0x20, 0x06
_ALLOW = _Instruction(_RETURN, 0x7FFF0000)
# The layout of `struct seccomp_data`, from which a filter loads its input.
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET, _ARGUMENT_BYTES = 0, 4, 16, 8


def install(stop: Stop, calls: Mapping[int, Condition | None]) -> int:
    """Stop the calls with these numbers from now on: always, or only when their condition holds.

    With ``Stop.FOR_LISTENER``, return the descriptor on which the stopped calls arrive. Raises
    ``OSError`` if the kernel refuses the filter.
    """
    architecture, seccomp_number = _PROCESSORS[platform.machine()]
    program = _program(architecture, stop, calls)
    code = ctypes.create_string_buffer(b"".join(line.packed() for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    # Without this promise, only root may install a filter.
    set_process_option(_PR_SET_NO_NEW_PRIVS, 1)

    def set_filter(flags: int) -> int:
        return checked(LIBC.syscall(seccomp_number, _SET_MODE_FILTER, flags, header))

    if stop is Stop.FOR_TRACER:
        return set_filter(0)
    try:
        return set_filter(_FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return set_filter(_FLAG_NEW_LISTENER)


def _program(
    architecture: int, stop: Stop, calls: Mapping[int, Condition | None]
) -> list[_Instruction]:
    # A 32-bit program numbers its calls differently, so none of its calls is stopped.
    program = [
        _Instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _Instruction(Match.EQUALS, architecture, skip_if_true=1),
        _ALLOW,
        _Instruction(_LOAD, _NUMBER_OFFSET),
    ]
    for number, condition in calls.items():
        body = _decision(_Instruction(_RETURN, stop), condition)
        program += [_Instruction(Match.EQUALS, number, skip_if_false=len(body)), *body]
    return [*program, _ALLOW]


def _decision(stop: _Instruction, condition: Condition | None) -> list[_Instruction]:
    """Return the instructions that decide about a call once its number has matched."""
    if condition is None:
        return [stop]
    body = [_Instruction(_LOAD, _ARGUMENTS_OFFSET + _ARGUMENT_BYTES * condition.argument)]
    for value in condition.values:
        body += [_Instruction(condition.match, value, skip_if_false=1), stop]
    return [*body, _ALLOW]
