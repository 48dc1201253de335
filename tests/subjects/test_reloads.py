"""A load after the next save is skipped only if the very same files have passed it before."""

import os

import pytest

from durabench.banks.shapes import bank_spec
from durabench.records.verdicts import Verdict
from durabench.strategies.user import class_spec
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.reloads import contents_digest
from durabench.subjects.strategy import StrategySubject
from tests.support.recovering import Replaces


def fill(directory):
    (directory / "folder").mkdir(parents=True)
    (directory / "a").write_bytes(b"same")
    (directory / "b").write_bytes(b"same")
    os.link(directory / "a", directory / "folder/a")
    (directory / "latest").symlink_to("a")


def stamp(directory, names=("a", "b", "folder", "latest"), start_s=1):
    for time_s, name in enumerate(names, start_s):
        os.utime(directory / name, (time_s, time_s), follow_symlinks=False)


def relink(directory):
    (directory / "folder/a").unlink()
    os.link(directory / "b", directory / "folder/a")


@pytest.mark.parametrize(
    "change",
    [
        lambda directory: (directory / "b").write_bytes(b"sane"),
        lambda directory: (directory / "b").chmod(0o400),
        lambda directory: (directory / "folder/empty").touch(),
        relink,
    ],
)
def test_the_digest_shows_whatever_a_loader_could_see(tmp_path, change):
    fill(tmp_path)
    stamp(tmp_path)
    before = contents_digest(tmp_path)
    stamp(tmp_path, start_s=100)
    assert contents_digest(tmp_path) == before
    stamp(tmp_path, names=("b", "a", "folder", "latest"))
    assert contents_digest(tmp_path) != before
    change(tmp_path)
    stamp(tmp_path)
    assert contents_digest(tmp_path) != before


def test_a_copy_is_the_same_directory_in_another_place(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    fill(first)
    second.mkdir()
    DirectoryCopy.of(first).restore(second)
    assert contents_digest(second) == contents_digest(first)


def test_only_files_that_have_passed_are_not_loaded_again(tmp_path):
    directory, loads = tmp_path / "checkpoints", tmp_path / "loads"

    class Counted(Replaces):
        def save(self, state, step):
            if not (self.directory / "skip").exists():
                super().save(state, step)

        def load(self):
            with loads.open("a") as file:
                file.write(".")
            return super().load()

    subject = StrategySubject(class_spec("counted", Counted), bank_spec("transformer", 64 * 1024))
    directory.mkdir()

    def judged(leftover):
        for path in [*directory.iterdir(), loads]:
            path.unlink(missing_ok=True)
        subject.prepare(directory)
        (directory / leftover).touch()
        return subject.judge(directory, b"").verdict, len(loads.read_text())

    assert judged("model.tmp") == (Verdict.INTACT, 2)
    assert judged("model.tmp") == (Verdict.INTACT, 1)
    assert judged("skip") == judged("skip") == (Verdict.STUCK, 2)
