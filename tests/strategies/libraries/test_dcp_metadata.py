"""Why a power cut loses ``dcp+steps``: torch fsyncs ``.metadata`` while Python still buffers it."""

import io
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from durabench.banks.shapes import bank_spec
from durabench.records.verdicts import Verdict
from durabench.strategies.libraries.dcp import DcpFolderPerStep
from durabench.subjects.strategy import StrategySubject
from tests.engines.block.subjects import findings
from tests.support.libraries import library
from tests.support.searches import outcomes, verdict

BANK = bank_spec("mixed", 256 * 1024)
STATES = 12


class FlushedBeforeFsync(io.BufferedWriter):
    """A file that empties its buffer when asked for its descriptor, which torch does only to fsync it."""

    def fileno(self):
        self.flush()
        return super().fileno()


class FlushingMetadata(FileSystem):
    """Torch's own filesystem, with the missing flush added for the metadata and for nothing else."""

    @contextmanager
    def create_stream(self, path, mode):
        if path.name == ".metadata.tmp":
            with FlushedBeforeFsync(io.FileIO(path, mode)) as stream:
                yield stream
        else:
            with super().create_stream(path, mode) as stream:
                yield stream


class WithTheFlush(DcpFolderPerStep):
    """``dcp+steps``, saving through that filesystem."""

    def __init__(self, directory, layout):
        super().__init__(directory, layout, background=False, fallback=False)

    def save(self, state, step):
        writer = dcp.FileSystemWriter(self._folder(step))
        writer.fs = FlushingMetadata()
        dcp.save(state, storage_writer=writer)
        self._rotate(step)


def cuts(strategy, bank, scratch):
    subject = StrategySubject(strategy, bank)
    return findings(subject, "ext4", scratch, until=Verdict.LOST, states=STATES)


def test_the_missing_flush_is_what_turns_a_rollback_into_a_loss(tmp_path):
    stock = library("dcp+steps")
    mended = replace(stock, build=lambda directory, layout: WithTheFlush(directory, layout))
    loss = outcomes(cuts(stock, BANK, tmp_path))[-1]
    assert loss.verdict is Verdict.LOST
    # This is what pickle says of an empty file.
    assert "Ran out of input" in loss.detail
    # Torch flushes no directory either, so an acknowledged step can still vanish.
    assert verdict(cuts(mended, BANK, tmp_path)) is Verdict.ROLLED_BACK


@pytest.mark.skipif(
    io.DEFAULT_BUFFER_SIZE > 8192, reason="this Python buffers more than the metadata"
)
def test_metadata_that_outgrows_pythons_buffer_is_written_before_the_fsync(tmp_path):
    many_tensors = bank_spec("transformer", BANK.size_bytes)
    found = cuts(library("dcp+steps"), many_tensors, tmp_path)
    assert verdict(found) is Verdict.ROLLED_BACK
