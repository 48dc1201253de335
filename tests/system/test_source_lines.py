"""A paused call is traced to the line of the user's code that made it, and never to any other."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from durabench.strategies.user import class_spec
from durabench.system.processes.children import call_forked
from durabench.system.processes.source_lines import source_of
from durabench.system.syscalls.interceptor import intercepted


def sources(save, folder, name="saver"):
    """Return the line of the first call of each kind on each name, while ``save`` runs as a strategy."""

    def run(directory, _):
        class_spec(name, save).build(directory, {})

    found = {}
    with intercepted(run, folder, 60) as writer:
        for call in writer.calls():
            found.setdefault((call.action, call.paths[-1]), source_of(call.notification.thread_id))
            writer.allow(call)
    assert writer.failure is None
    return found


def make_folder(path):
    os.mkdir(path)


def test_calls_through_libraries_and_helpers_get_the_users_line(tmp_path):
    def save(directory):
        torch.save({"a": torch.ones(3)}, directory / "a")
        (directory / "b").write_text("b")
        shutil.copyfile(
            directory / "b",
            directory / "c",
        )
        make_folder(directory / "d")

    found = sources(save, tmp_path)
    assert found["write", "a"].text.startswith("torch.save(")
    assert found["write", "b"].text == '(directory / "b").write_text("b")'
    assert found["open", "c"].text == 'shutil.copyfile(directory / "b", directory / "c",)'
    helper = found["mkdir", "d"]
    assert (helper.function, helper.line) == (
        "make_folder",
        make_folder.__code__.co_firstlineno + 1,
    )
    assert helper.file.endswith("test_source_lines.py")
    assert not os.path.isabs(helper.file)
    assert [caller.text for caller in helper.callers] == ['make_folder(directory / "d")']


def test_each_thread_and_each_forked_child_has_a_line_of_its_own(tmp_path):
    def save(directory):
        together = threading.Barrier(2)

        def first():
            together.wait()
            os.mkdir(directory / "first")

        def second():
            together.wait()
            os.mkdir(directory / "second")

        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(first), pool.submit(second)]:
                future.result()
            # The thread has left the user's code by now, so its last line would be stale.
            pool.submit(os.mkdir, directory / "library").result()
        if (pid := os.fork()) == 0:
            os.mkdir(directory / "child")
            os._exit(0)
        os.waitpid(pid, 0)
        os.mkdir(directory / "parent")

    found = sources(save, tmp_path)
    for name in ("first", "second", "child", "parent"):
        assert found["mkdir", name].text == f'os.mkdir(directory / "{name}")'
    assert found["mkdir", "library"] is None


def test_a_long_loop_ends_the_tracing_and_leaves_no_stale_line(tmp_path):
    def save(directory):
        os.mkdir(directory / "before")
        for _ in range(200_000):
            pass
        os.mkdir(directory / "after")

    found = sources(save, tmp_path)
    assert found["mkdir", "before"]
    assert found["mkdir", "after"] is None


@pytest.mark.parametrize(("name", "file"), [("saver", None), ("shutil:Saver", "shutil.py")])
def test_a_library_is_the_users_code_only_if_the_class_lives_there(tmp_path, name, file):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "old").touch()
    source = sources(shutil.rmtree, tmp_path / "folder", name)["delete", "old"]
    assert (source and source.file) == file


def test_a_save_that_no_engine_watches_is_not_traced(tmp_path):
    def is_traced():
        before = sys.gettrace()
        class_spec("saver", str).build(tmp_path, {})
        return sys.gettrace() is not before

    assert not call_forked(is_traced, 60)


def test_a_dead_writer_has_no_line(tmp_path):
    def run(directory, _):
        class_spec("saver", make_folder).build(directory / "new", {})

    with intercepted(run, tmp_path, 60) as writer:
        thread_id = next(writer.calls()).notification.thread_id
        assert source_of(thread_id).function == "make_folder"
    assert source_of(thread_id) is None
