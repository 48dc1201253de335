"""Sequences that xfstests requires to survive a cut after their last step, each with a control."""

import os

import pytest

from durabench.records.verdicts import Verdict
from durabench.subjects.judgement import Judgement
from tests.engines.block.subjects import FILESYSTEMS, findings, flush, payload
from tests.support.searches import SmallSubject, verdict

FIRST, SECOND = payload(1, 32768), payload(2, 32768)


def holds(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


class Sequence(SmallSubject):
    timeout_s = 30.0

    def __init__(self, fsync):
        self.fsync = fsync

    def prepare(self, directory):
        pass

    def run(self, directory, output):
        self.steps(directory)
        os.write(output, b"done")

    def promised(self, output):
        return output

    def judge(self, directory, output):
        kept = not output or self.kept(holds(directory))
        return Judgement(Verdict.INTACT if kept else Verdict.LOST)


class Generic056(Sequence):
    """A new link must not cost a file the data that was flushed before it."""

    def steps(self, directory):
        (directory / "foo").write_bytes(FIRST)
        self.fsync(directory / "foo")
        os.link(directory / "foo", directory / "link")
        (directory / "bar").touch()
        self.fsync(directory / "bar")

    def kept(self, files):
        return files.get("foo") == FIRST


class Generic090(Sequence):
    """An append to a file with two names."""

    def prepare(self, directory):
        (directory / "foo").write_bytes(FIRST)
        os.link(directory / "foo", directory / "link")

    def steps(self, directory):
        with (directory / "foo").open("ab") as file:
            file.write(SECOND)
        self.fsync(directory / "foo")

    def kept(self, files):
        return files.get("foo") == FIRST + SECOND


class Generic322(Sequence):
    """A flush of a file keeps its new name."""

    def steps(self, directory):
        (directory / "foo").write_bytes(FIRST)
        self.fsync(directory / "foo")
        (directory / "foo").rename(directory / "bar")
        self.fsync(directory / "bar")

    def kept(self, files):
        return files.get("bar") == FIRST


class Generic341(Sequence):
    """A new directory under a moved one's name must not take its files with it."""

    def prepare(self, directory):
        (directory / "a/x").mkdir(parents=True)
        (directory / "a/x/foo").write_bytes(FIRST)
        (directory / "a/x/bar").write_bytes(SECOND)

    def steps(self, directory):
        (directory / "a/x").rename(directory / "a/y")
        (directory / "a/x").mkdir()
        self.fsync(directory / "a/x")

    def kept(self, files):
        return files == {"a": None, "a/x": None, "a/y": None, "a/y/foo": FIRST, "a/y/bar": SECOND}


class Generic376(Sequence):
    """A new file under a moved one's name."""

    def prepare(self, directory):
        (directory / "d").mkdir()
        (directory / "d/foo").touch()

    def steps(self, directory):
        (directory / "d/foo").rename(directory / "d/bar")
        (directory / "d/foo").touch()
        self.fsync(directory / "d/bar")

    def kept(self, files):
        return {"d/foo", "d/bar"} <= files.keys()


@pytest.mark.parametrize("filesystem", FILESYSTEMS)
@pytest.mark.parametrize("sequence", Sequence.__subclasses__())
def test_it_survives_and_only_thanks_to_its_fsyncs(tmp_path, sequence, filesystem):
    assert verdict(findings(sequence(flush), filesystem, tmp_path, states=18)) is Verdict.INTACT
    control = findings(sequence(lambda path: None), filesystem, tmp_path, Verdict.LOST, states=18)
    assert verdict(control) is Verdict.LOST
