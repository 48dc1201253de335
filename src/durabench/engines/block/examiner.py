"""Mounts a crash state and has it judged, unless the same files were judged under the same claim."""

import errno
import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from durabench.engines.block.disk import DIRECTORY, Disk
from durabench.engines.block.recorder import DiskContents
from durabench.engines.digests import tree_digest
from durabench.records.verdicts import Verdict
from durabench.subjects.subject import Judgement, Subject
from durabench.system.linux.mounts import MountError

#: Refusals that come from this machine, and say nothing about the crash state.
_NOT_THE_DISKS = {errno.ENOMEM, errno.EBUSY, errno.EPERM, errno.EACCES, errno.EMFILE, errno.ENFILE}


class Examiner:
    def __init__(self, disk: Disk, subject: Subject) -> None:
        self._disk = disk
        self._subject = subject
        self._known: defaultdict[bytes, list[tuple[object, Judgement]]] = defaultdict(list)

    def examine(self, contents: DiskContents, output: bytes) -> Judgement:
        self._disk.load(contents)
        with ExitStack() as stack:
            try:
                root = stack.enter_context(self._disk.mounted())
            except MountError as error:
                if error.errno in _NOT_THE_DISKS:
                    raise
                judgement = Judgement(
                    Verdict.LOST, detail=f"The filesystem did not mount: {error.strerror}"
                )
            else:
                judgement = self._judge(root, output)
        # A disk that failed under the loader would look just like a lost checkpoint.
        self._disk.recorder.check()
        return judgement

    def _judge(self, root: Path, output: bytes) -> Judgement:
        claim, digest = self._subject.claim(output), tree_digest(root / DIRECTORY)
        if digest is None:
            return self._subject.judge(root / DIRECTORY, output)
        for known_claim, judgement in self._known[digest]:
            if known_claim == claim and _takes_writes(root):
                return judgement
        judgement = self._subject.judge(root / DIRECTORY, output)
        self._known[digest].append((claim, judgement))
        return judgement


def _takes_writes(root: Path) -> bool:
    """The same files on a damaged filesystem are another state: the next save may fail there."""
    try:
        with (root / "probe").open("xb", buffering=0) as file:
            file.write(b"." * 4096)
            os.fsync(file.fileno())
    except OSError:
        return False
    return True
