"""Chooses the system calls that the interceptor pauses.

A paused call costs a round trip to another process, and a database makes thousands in each save. The
kernel's filter therefore lets through those that a run has no use for.
"""

from dataclasses import dataclass
from mmap import MAP_SHARED

from durabench.system.syscalls import restarts, table
from durabench.system.syscalls.arguments import OPEN_TO_CHANGE
from durabench.system.syscalls.seccomp import Condition, Match
from durabench.system.syscalls.stopped import StoppedCall

#: The calls that a selection can pause, by number.
PAUSABLE = table.all_except({"clone", "chmod", "mknod"}) | table.on_request()

_OFFSET_ARGUMENT, _MAP_FLAGS_ARGUMENT = 3, 3
_LOW_BITS = 0xFFFFFFFF


@dataclass(frozen=True)
class FileOffset:
    """A place in a file, as ``pread64`` or ``pwrite64`` gives it. A filter sees only the low 32 bits."""

    call: str
    low_bits: int

    @classmethod
    def of(cls, call: StoppedCall) -> "FileOffset | None":
        if call.name not in ("pread64", "pwrite64"):
            return None
        return cls(call.name, call.arguments[_OFFSET_ARGUMENT] & _LOW_BITS)


@dataclass(frozen=True)
class Selection:
    """The calls to pause. By default these are all the calls that change or flush a file."""

    writes: bool = True
    reads: bool = False
    #: The opens that give no right to write.
    read_opens: bool = False
    #: The reads or writes at this one place are paused even if the others are not.
    offset: FileOffset | None = None
    #: The calls that show a program to reach files in other ways: shared maps, io_uring and AIO.
    bypasses: bool = False

    def conditions(self, output: int, restart_calls: bool) -> dict[int, Condition | None]:
        """Return the filter's rules. Writes to the descriptor ``output`` are always paused."""
        wanted = {
            "write": self.writes,
            "read": self.reads,
            "map": self.bypasses,
            "submit": self.bypasses,
            "sigaction": restart_calls,
        }
        rules: dict[int, Condition | None] = {}
        for number, syscall in PAUSABLE.items():
            if wanted.get(syscall.family, True):
                rules[number] = self._condition(syscall)
            elif self.offset and self.offset.call == syscall.name:
                rules[number] = Condition(_OFFSET_ARGUMENT, Match.EQUALS, (self.offset.low_bits,))
            elif syscall.name == "write":
                rules[number] = Condition(0, Match.EQUALS, (output,))
        return rules

    def _condition(self, syscall: table.Syscall) -> Condition | None:
        if syscall.family == "sigaction":
            return restarts.SETS_A_HANDLER
        if syscall.family == "map":
            return Condition(_MAP_FLAGS_ARGUMENT, Match.HAS_ANY_BIT, (MAP_SHARED,))
        if syscall.flags_argument is not None and not self.read_opens:
            return Condition(syscall.flags_argument, Match.HAS_ANY_BIT, (OPEN_TO_CHANGE,))
        return None


#: The default, and the selection that leaves no call out.
CHANGES = Selection()
EVERYTHING = Selection(reads=True, read_opens=True, bypasses=True)
