"""Small subjects, which make the engine's tests independent of torch, and quick."""

import functools
import os
import random
import re
from contextlib import closing, suppress
from pathlib import Path

import pytest

from durabench.engines.block.engine import check_available, power_cuts
from durabench.records.errors import UntestableError
from durabench.records.schema import Cell, Outcome
from durabench.records.sizes import MIB
from durabench.records.verdicts import Verdict, worst
from durabench.storage import filesystems
from durabench.storage.filesystems import parse_filesystem
from durabench.subjects.subject import Budget, Judgement, Search
from durabench.system.linux.mount_table import mount_table

FILESYSTEMS = tuple(filesystems.FILESYSTEMS)


@functools.cache
def payload(step, size_bytes):
    return random.Random(step).randbytes(size_bytes)


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Replacing:
    """Replaces one file by a recipe. Its loader refuses a file that is no step's."""

    timeout_s = 30.0

    def __init__(self, recipe, size_bytes=4 * MIB, steps=2):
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
            file.write(data)
            if "fsync" in self.parts:
                os.fsync(file.fileno())
        if "rename" in self.parts:
            path.replace(directory / "model")
        if "dirsync" in self.parts:
            flush(directory)

    def claim(self, output):
        return max(map(int, re.findall(rb"ack (\d+)\n", output)), default=0)

    def judge(self, directory, output):
        acked = self.claim(output)
        try:
            step = self.payloads.index((directory / "model").read_bytes())
        except (OSError, ValueError):
            return Judgement(Verdict.LOST, acked)
        return Judgement(Verdict.INTACT if step >= acked else Verdict.ROLLED_BACK, acked, step)


def search_for(subject, scratch, states=None, seconds=None, **more):
    cell = Cell(target="t", filesystem="f", strategy="s", format="", size_bytes=4 * MIB)
    return Search(subject, cell, scratch, budget=Budget(states, seconds), **more)


def findings(subject, filesystem, scratch, until=None, **more):
    """All that the engine yields, or all up to the first outcome with the verdict ``until``."""
    require(filesystem)
    found = []
    search = search_for(subject, scratch, **more)
    with closing(power_cuts(search, parse_filesystem(filesystem))) as cuts:
        for finding in cuts:
            found.append(finding)
            if isinstance(finding, Outcome) and finding.verdict is until:
                break
    return found


def outcomes(found):
    return [finding for finding in found if isinstance(finding, Outcome)]


def verdict(found):
    return worst(outcome.verdict for outcome in outcomes(found))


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
