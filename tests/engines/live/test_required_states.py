"""A search that has time for nothing else must still find these."""

import os
from contextlib import suppress

from durabench.engines.budget import Budget
from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Verdict
from durabench.subjects.judgement import Judgement
from tests.engines.block.subjects import Replacing, flush
from tests.support.searches import directory, found_by, planned, verdict


class WithMetadata(Replacing):
    """It writes a small file between two others, and may hide an error in that write alone."""

    def __init__(self, hidden):
        super().__init__("rename+fsync+dirsync", 8 * KIB, steps=1)
        self.hidden = hidden

    def save(self, directory, data):
        (directory / "first").write_bytes(data)
        with (directory / "meta").open("wb", buffering=0) as file:
            with suppress(self.hidden):
                file.write(b"{}")
            os.fsync(file.fileno())
        flush(directory)
        super().save(directory, data)

    def judge(self, directory, output):
        if self.promised(output) and not (directory / "meta").read_bytes():
            return Judgement(Verdict.LOST)
        return super().judge(directory, output)


def test_an_error_that_is_hidden_in_the_write_of_one_file(tmp_path):
    def found(hidden):
        subject, only_required = WithMetadata(hidden), Budget.by_default(optional_s=0)
        search = planned(LiveEngine(), subject, Fault.IO_ERROR, directory(tmp_path), only_required)
        return verdict(found_by(search))

    assert (found(OSError), found(KeyError)) == (Verdict.LOST, Verdict.INTACT)
