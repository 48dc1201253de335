"""Keeps a program's signals from failing the calls that the interceptor holds.

A handled signal ends a call that waits for the listener. The call then fails with EINTR, unless the
handler was installed with ``SA_RESTART``. Calls on a local file never fail like that, so correct
programs do not expect it. The cure is to give every handler that flag. It has a price: a signal then no
longer ends a blocking ``read`` or ``wait`` either, and a few programs rely on that.
"""

import signal
import sys
from contextlib import suppress

from durabench.system.syscalls.seccomp import Condition, Match
from durabench.system.syscalls.stopped import WORD_BYTES, StoppedCall

#: ``rt_sigaction`` changes a handler only if its second argument is not a null pointer.
SETS_A_HANDLER = Condition(argument=1, match=Match.HAS_ANY_BIT, values=(0xFFFFFFFF,))

_SA_RESTART = 0x10000000


def flag_present_handlers() -> None:
    """Give the flag to the handlers that this process inherited."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.siginterrupt(number, False)


def flag_new_handler(call: StoppedCall) -> None:
    """Add the flag to the arguments of a stopped ``rt_sigaction``."""
    # The structure starts with the handler and the flags. It is the C library's own copy, on the stack.
    address = call.arguments[1] + WORD_BYTES
    # If the thread has gone or the address is bad, the call will do nothing.
    with suppress(OSError, OverflowError), open(f"/proc/{call.thread_id}/mem", "r+b", 0) as memory:
        memory.seek(address)
        memory.write((call.word(address) | _SA_RESTART).to_bytes(WORD_BYTES, sys.byteorder))
