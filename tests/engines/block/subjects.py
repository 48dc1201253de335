"""Small subjects, which make the engine's tests independent of torch, and quick."""

import functools
import os
import random
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from durabench.engines.block.needs import check_available
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.records.verdicts import Verdict
from durabench.storage import filesystems
from durabench.storage.filesystems import parse_filesystem
from durabench.subjects.judgement import Judgement
from durabench.system.linux.mount_table import mount_table
from tests.support.searches import (
    SmallSubject,
    found_by,
    limited,
    planned_cuts,
)

FILESYSTEMS = tuple(filesystems.FILESYSTEMS)


@functools.cache
def payload(step, size_bytes):
    return random.Random(step).randbytes(size_bytes)


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Replacing(SmallSubject):
    """Replaces one file by a recipe. Its loader refuses a file that is no step's."""

    def __init__(self, recipe, size_bytes=4 * MIB, steps=2):
        self.size_bytes = size_bytes
        self.parts = recipe.split("+")
        self.payloads = [payload(step, size_bytes) for step in range(steps + 1)]

    def prepare(self, directory):
        (directory / "model").write_bytes(self.payloads[0])

    def run(self, directory, output):
        for step in range(1, len(self.payloads)):
            os.write(output, b"begin %d\n" % step)
            self.save(directory, self.payloads[step])
            os.write(output, b"ack %d\n" % step)

    def save(self, directory, data):
        path = directory / ("model.new" if "rename" in self.parts else "model")
        with path.open("wb", buffering=0) as file:
            assert file.write(data) == len(data)
            if "fsync" in self.parts:
                os.fsync(file.fileno())
        if "rename" in self.parts:
            path.replace(directory / "model")
        if "fsync-again" in self.parts:
            flush(directory / "model")
        if "dirsync" in self.parts:
            flush(directory)

    def promised(self, output):
        return max(map(int, re.findall(rb"ack (\d+)\n", output)), default=0)

    def judge(self, directory, output):
        acked = self.promised(output)
        try:
            step = self.payloads.index((directory / "model").read_bytes())
        except (OSError, ValueError):
            return Judgement(Verdict.LOST, acked)
        return Judgement(Verdict.INTACT if step >= acked else Verdict.ROLLED_BACK, acked, step)


def findings(subject, filesystem, scratch, until=None, states=None, seconds=None, seed=0, **more):
    """All that the engine yields, or all up to the first outcome with the verdict ``until``."""
    require(filesystem)
    return found_by(
        planned_cuts(subject, filesystem, scratch, limited(states, seconds), seed), until, **more
    )


def require(filesystem="ext4"):
    """In CI a machine that cannot run the engine fails, since a skip would pass unnoticed."""
    try:
        check_available(parse_filesystem(filesystem))
    except UntestableError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def left_behind(folder):
    """Mounts under ``folder``, and loop devices on a file in it or on a disk that has lost its path."""
    things = [mount.point for mount in mount_table() if mount.point.is_relative_to(folder)]
    for device in Path("/sys/block").glob("loop*"):
        with suppress(OSError):
            if str(folder) in (device / "loop/backing_file").read_text():
                things.append(device)
    return things


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
