"""What each mode of ``fallocate`` adds to a trace.

Few drives support ``FALLOC_FL_WRITE_ZEROES``, so the observer is told of each call directly.
"""

import os

import pytest

from durabench.engines.model.observer import Observer
from durabench.engines.model.trace import Write
from durabench.engines.model.trace_builder import TraceBuilder
from durabench.records.errors import UntestableError
from durabench.system.syscalls import table
from durabench.system.syscalls.stopped import StoppedCall

KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE, UNSHARE_RANGE, WRITE_ZEROES = 0x1, 0x2, 0x10, 0x40, 0x80


def changes_by(mode, folder):
    (root := folder.resolve() / "root").mkdir()
    (root / "f").write_bytes(b"abcdef")
    syscall = next(call for call in table.all_except(()).values() if call.name == "fallocate")
    with (folder / "data").open("wb") as data, (root / "f").open("r+b") as file:
        builder = TraceBuilder(str(root), data)
        known = len(builder.operations)
        call = StoppedCall(os.getpid(), syscall, (file.fileno(), mode, 1, 3, 0, 0))
        Observer(builder).watch(call).record(0)
        return [operation.change for operation in builder.operations[known:]]


@pytest.mark.parametrize("mode", [WRITE_ZEROES, ZERO_RANGE, PUNCH_HOLE | KEEP_SIZE])
def test_zeroing_a_range_is_a_write(tmp_path, mode):
    (change,) = changes_by(mode, tmp_path)
    assert change == Write(change.node, 1, 3, None)


@pytest.mark.parametrize("mode", [0, KEEP_SIZE, UNSHARE_RANGE])
def test_allocating_changes_no_data(tmp_path, mode):
    assert changes_by(mode, tmp_path) == []


def test_an_unknown_mode_is_never_taken_for_harmless(tmp_path):
    with pytest.raises(UntestableError, match="unknown mode 0x100"):
        changes_by(0x100, tmp_path)
