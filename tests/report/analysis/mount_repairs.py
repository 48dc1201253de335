"""Savers and real mounts that fail together, and the change that the report's fix asks for."""

import os
import time
from typing import NamedTuple

import torch

from durabench.records.verdicts import Fault
from durabench.report.analysis.cause_kinds import CauseKind, Party
from tests.support.buggy import HidesErrors, Sound, flush_directory, write_flushed


class FlushesAgain(Sound):
    def save(self, state, step):
        super().save(state, step)
        flush_directory(self.path)


class RenamesUnflushed(Sound):
    def save(self, state, step):
        torch.save(state, self.directory / "staged")
        os.replace(self.directory / "staged", self.path)


class WritesAMarkerLast(Sound):
    def save(self, state, step):
        write_flushed(state, self.directory / f"{step:05}.pt")
        write_flushed(step, self.directory / f"{step:05}.done")

    def load(self):
        return torch.load(max(self.directory.glob("*.done")).with_suffix(".pt"))


class RenamesAFolder(Sound):
    """An object store moves a folder's files one at a time."""

    def save(self, state, step):
        staged = self.directory / "staged"
        staged.mkdir(exist_ok=True)
        write_flushed(step, staged / "step")
        write_flushed(state, staged / "model.pt")
        staged.rename(self.directory / f"step-{step:05}")

    def load(self):
        newest = max(self.directory.glob("step-*"))
        torch.load(newest / "step")
        return torch.load(newest / "model.pt")


class OverwritesAndFlushes(Sound):
    def save(self, state, step):
        write_flushed(state, self.path)


class WaitsForeverAfterAnError(Sound):
    def save(self, state, step):
        try:
            super().save(state, step)
        except (OSError, RuntimeError):
            time.sleep(3600)


class Setup(NamedTuple):
    mount: str
    saver: type


class MountRepair(NamedTuple):
    kind: CauseKind
    at_fault: tuple[Party, ...]
    fault: Fault
    before: Setup
    fix: str
    after: Setup
    long: bool = True
    timeout_s: float = 30


MOUNT_REPAIRS = [
    MountRepair(
        *(CauseKind.MOUNT_DROPS_DIRECTORY_FLUSH, (Party.MOUNT,), Fault.POWER_CUT),
        *(Setup("sshfs", Sound), "once more after the rename", Setup("sshfs", FlushesAgain)),
        long=False,
    ),
    MountRepair(
        *(CauseKind.MOUNT_DROPS_DIRECTORY_FLUSH, (Party.MOUNT, Party.SAVER), Fault.POWER_CUT),
        *(Setup("sshfs", RenamesUnflushed), "before the rename, too", Setup("sshfs", FlushesAgain)),
    ),
    MountRepair(
        *(CauseKind.EXPOSES_INCOMPLETE_FILE, (Party.SAVER,), Fault.POWER_CUT),
        *(Setup("sshfs", OverwritesAndFlushes), "a marker last", Setup("sshfs", WritesAMarkerLast)),
    ),
    MountRepair(
        *(CauseKind.MOUNT_KEEPS_DATA_ON_CLIENT, (Party.MOUNT,), Fault.CLIENT_LOSS),
        Setup("rclone:vfs-cache-mode=writes", WritesAMarkerLast),
        "--vfs-cache-mode off",
        Setup("rclone:vfs-cache-mode=off", WritesAMarkerLast),
    ),
    MountRepair(
        *(CauseKind.MOUNT_RENAMES_IN_STEPS, (Party.MOUNT,), Fault.CLIENT_LOSS),
        Setup("s3fs", RenamesAFolder),
        "a marker last",
        Setup("s3fs", WritesAMarkerLast),
    ),
    MountRepair(
        *(CauseKind.SERVER_LOSES_FLUSHED_DATA, (Party.SERVER,), Fault.POWER_CUT),
        *(Setup("nfs:async", Sound), "sync", Setup("nfs:sync", Sound)),
    ),
    MountRepair(
        *(CauseKind.HIDES_ERROR, (Party.SAVER,), Fault.LINK_LOSS),
        *(Setup("sshfs", HidesErrors), "Let the error reach the caller", Setup("sshfs", Sound)),
    ),
    MountRepair(
        *(CauseKind.HANGS_AFTER_ERROR, (Party.SAVER,), Fault.LINK_LOSS),
        *(
            Setup("sshfs", WaitsForeverAfterAnError),
            "Let an error end the save",
            Setup("sshfs", Sound),
        ),
        timeout_s=5,
    ),
]
#: No mount that the tests can start is known to do these, so only made-up results try their rules.
WITHOUT_A_REAL_MOUNT = {CauseKind.MOUNT_HIDES_ERROR, CauseKind.MOUNT_HANGS}
