"""Small subjects, and ways to see every directory that the model derives for one."""

import os
import stat
import tempfile
from dataclasses import replace
from pathlib import Path

from durabench.engines.budget import Budget
from durabench.engines.model.engine import ModelEngine
from durabench.records.verdicts import Fault, Verdict
from durabench.subjects.judgement import Judgement
from durabench.system.processes.children import call_forked
from tests.support.searches import (
    SmallSubject,
    directory,
    found_by,
    outcomes,
    planned,
    trials,
    verdict,
)

PAGE = 4096
#: It is not 65534, which is how a user namespace shows any user that it does not map.
ORDINARY_USER = 65000
EVERY_STATE = Budget(states=100_000)


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def put(path, data, sync=False):
    with open(path, "wb", buffering=0) as file:
        file.write(data)
        if sync:
            os.fsync(file.fileno())


def snapshot(directory):
    """By relative path: a file's bytes, a link's target as text, or ``None`` for a directory."""
    found = {}
    for entry in os.scandir(directory):
        mode = entry.stat(follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode):
            found[entry.name] = None
            found |= {f"{entry.name}/{name}": held for name, held in snapshot(entry).items()}
        elif stat.S_ISLNK(mode):
            found[entry.name] = os.readlink(entry)
        else:
            with open(entry, "rb") as file:
                found[entry.name] = file.read()
    return found


class Script(SmallSubject):
    """Runs a function inside the directory, then prints ``done``. Remembers what it is shown."""

    def __init__(self, body, setup=lambda: None, look=snapshot, check=None, timeout_s=30.0):
        self.body, self.setup, self.look, self.check = body, setup, look, check
        self.timeout_s = timeout_s
        self.seen = []

    def prepare(self, directory):
        self.directory = directory
        before = os.open(".", os.O_PATH)
        os.chdir(directory)
        try:
            self.setup()
        finally:
            os.fchdir(before)
            os.close(before)

    def run(self, directory, output):
        os.chdir(directory)
        self.output = output
        self.body()
        self.say("done")

    def say(self, text):
        os.write(self.output, f"{text}\n".encode())

    def promised(self, output):
        return output

    def judge(self, directory, output):
        assert directory == self.directory
        files = self.look(directory)
        self.seen.append((output, files))
        return Judgement(Verdict.FAILED if self.check and not self.check(files) else Verdict.INTACT)

    def after(self, line="done"):
        """The states shown once this line had been printed."""
        return [files for output, files in self.seen if line.encode() in output.splitlines()]


class WithoutLanes(ModelEngine):
    """Has every state judged in the test's own process, where a script can remember it."""

    def record(self, subject, fault, storage, seed, examine):
        def one_by_one(recordings):
            return examine(replace(recording, lane=None) for recording in recordings)

        return super().record(subject, fault, storage, seed, one_by_one)


def findings(subject, scratch, fault=Fault.POWER_CUT, budget=None, seed=0, lanes=False, **more):
    engine, budget = ModelEngine() if lanes else WithoutLanes(), budget or Budget.by_default(60)
    return found_by(planned(engine, subject, fault, directory(scratch), budget, seed), **more)


def trial(found):
    (only,) = trials(found)
    return only


def explored(scratch, body, setup=lambda: None, fault=Fault.POWER_CUT, **more):
    """The script, once it has been shown every state."""
    script = Script(body, setup, **more)
    found = findings(script, scratch, fault, budget=EVERY_STATE)
    assert verdict(found) is Verdict.INTACT, outcomes(found)[-1].detail
    return script


def within_bound(subject, scratch, fault=Fault.POWER_CUT):
    """The verdict of the required states alone."""
    return verdict(findings(subject, scratch, fault, Budget(optional_s=0, fail_fast=True)))


def as_ordinary_user(attempt):
    """Call ``attempt`` with a folder, in a child that has no privileges. It can import nothing new."""

    def child():
        os.chdir("/")
        if os.getuid() == 0:
            os.setgroups([])
            os.setgid(ORDINARY_USER)
            os.setuid(ORDINARY_USER)
        return attempt(Path(folder))

    with tempfile.TemporaryDirectory() as folder:
        if os.getuid() == 0:
            os.chown(folder, ORDINARY_USER, ORDINARY_USER)
        return call_forked(child, 120)
