"""Small jobs for the engines to crash. They are judged in this process, so a state costs little."""

import os
import re
import warnings
from contextlib import contextmanager

import pytest
import torch

from durabench import Saver
from durabench.engines.live.engine import LiveEngine
from durabench.engines.model.engine import ModelEngine
from durabench.records.verdicts import Fault, Verdict
from durabench.snapshot import JobRunner, MultiNodeSnapshotManager, SnapshotManager
from durabench.subjects.judgement import Judgement
from tests.checkpoint.reference_job import TOTALS, add_three, reference_job
from tests.engines.block.subjects import FILESYSTEMS, findings
from tests.support.searches import (
    SmallSubject,
    directory,
    found_by,
    limited,
    outcomes,
    planned,
)

WAYS = {
    "kill": (LiveEngine(), Fault.KILL),
    "io-error": (LiveEngine(), Fault.IO_ERROR),
    "model kill": (ModelEngine(), Fault.KILL),
    "model cut": (ModelEngine(), Fault.POWER_CUT),
}


def verdicts(subject, way, scratch, states=None, until=None, seed=0):
    """``way`` is one of ``WAYS``, or a filesystem to cut the power under."""
    if way in FILESYSTEMS:
        return outcomes(findings(subject, way, scratch, until, states, seed=seed))
    engine, fault = WAYS[way]
    if obstacle := engine.obstacle(directory(scratch), 0):
        pytest.skip(str(obstacle))
    search = planned(engine, subject, fault, directory(scratch), limited(states), seed)
    return outcomes(found_by(search, until))


def assert_intact(found, at_least):
    assert [(o.verdict, o.point, o.detail) for o in found if o.verdict is not Verdict.INTACT] == []
    assert len(found) >= at_least


@contextmanager
def _flushing(flushes):
    with pytest.MonkeyPatch.context() as patch:
        if not flushes:
            patch.setattr(os, "fsync", lambda descriptor: None)
        yield


class _Subject(SmallSubject):
    timeout_s = 60.0

    def promised(self, output):
        return max(map(int, re.findall(rb"ack (\d+)", output)), default=-1)

    def judge(self, directory, output):
        acked = self.promised(output)
        # The thousands of flushes of a resumed job that nobody cuts would only take time.
        with warnings.catch_warnings(action="ignore"), _flushing(False):
            try:
                loaded = self.resume(directory)
            except Exception as error:
                return Judgement(Verdict.LOST, detail=repr(error))
        return Judgement(Verdict.INTACT if loaded >= acked else Verdict.ROLLED_BACK)


class ReferenceJob(_Subject):
    """From an empty directory to the end, and then resumed from ``"latest"``."""

    def __init__(self, nodes=(), flushes=True, trusts_files=False):
        self.nodes, self.flushes, self.trusts_files = nodes, flushes, trusts_files

    def prepare(self, directory):
        pass

    def manager(self, directory):
        if self.nodes:
            return MultiNodeSnapshotManager(directory / "job", max_to_keep=2)
        return SnapshotManager(directory / "db")

    def finish(self, directory, before_epoch, resume_from_epoch="latest"):
        def epoch(state):
            before_epoch(state["position"] // 3)
            add_three(state)

        jobs = {node: reference_job(epoch) for node in self.nodes or ["one"]}
        runner = JobRunner(
            jobs if self.nodes else jobs["one"], self.manager(directory), resume_from_epoch
        )
        assert runner.run() == 4
        assert {job.state["total"].item() for job in jobs.values()} == {TOTALS[-1]}

    def run(self, directory, output):
        with _flushing(self.flushes):
            self.finish(directory, lambda saved: os.write(output, b"ack %d\n" % saved))
        os.write(output, b"ack 4\n")

    def resume(self, directory):
        start, saved = "latest", []
        if self.trusts_files:
            start = max((int(p.suffix[1:]) for p in directory.rglob("*.00000?")), default=None)
        self.finish(directory, saved.append, start)
        assert self.manager(directory).load_latest()[0] == 4
        return min(saved, default=4)


class Wandering(_Subject):
    """Keeps one checkpoint, while its steps repeat and go back. Its output counts the saves."""

    STEPS = (5, 5, 5, 3, 5)

    def __init__(self, kind, flushes=True):
        self.kind, self.flushes = kind, flushes

    def save(self, directory, step, count):
        state = {"count": torch.tensor(count)}
        if self.kind == "saver":
            with Saver(directory, 1) as saver:
                saver.save(state, step)
        else:
            with MultiNodeSnapshotManager(directory, self.kind, max_to_keep=1) as manager:
                manager.save(step, {"a": state, "b": state})

    def load(self, directory):
        if self.kind == "saver":
            return Saver(directory).restore()["count"].item()
        _, states = MultiNodeSnapshotManager(directory, self.kind).load_latest()
        assert states["a"] == states["b"]
        return states["a"]["count"].item()

    def prepare(self, directory):
        self.save(directory, self.STEPS[0], 0)

    def run(self, directory, output):
        with _flushing(self.flushes):
            for count, step in enumerate(self.STEPS[1:], 1):
                os.write(output, b"begin %d\n" % count)
                self.save(directory, step, count)
                os.write(output, b"ack %d\n" % count)

    def resume(self, directory):
        loaded = self.load(directory)
        self.save(directory, 5, 99)
        assert self.load(directory) == 99
        return loaded
