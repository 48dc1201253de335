"""Which system calls the interceptor hands out, and the paths that it gives for them."""

import mmap
import os

import pytest

from durabench.records.errors import UntestableError
from durabench.system.syscalls.interceptor import intercepted


def calls_of(body, directory):
    """Run ``body`` inside the directory, and return each call's action and paths."""

    def run(directory, output):
        os.chdir(directory)
        body()

    calls = []
    try:
        with intercepted(run, directory, 30) as interceptor:
            for call in interceptor.calls():
                calls.append((call.action, *call.paths))
                interceptor.allow(call)
            assert interceptor.failure is None
    except UntestableError as error:
        pytest.skip(str(error))
    return calls


@pytest.mark.parametrize(
    "prefix", ["/proc/self/fd/{}", "/proc/thread-self/fd/{}", "/dev/fd/{}", "/proc/self/cwd"]
)
def test_paths_through_proc_self_are_those_of_the_stopped_thread(tmp_path, prefix):
    def body():
        base = prefix.format(os.open(".", os.O_RDONLY))
        os.mkdir(f"{base}/new")
        os.rename(f"{base}/new", f"{base}/final")
        os.rmdir(f"{base}/final")

    expected = [("mkdir", "new"), ("rename", "new", "final"), ("delete", "final")]
    assert calls_of(body, tmp_path) == expected


def test_a_file_that_is_reached_through_its_descriptor_link_is_followed(tmp_path):
    (tmp_path / "f").write_bytes(b"old")

    def body():
        link = f"/proc/self/fd/{os.open('f', os.O_RDONLY)}"
        os.truncate(link, 1)
        os.open(link, os.O_WRONLY | os.O_TRUNC)

    assert calls_of(body, tmp_path) == [("resize", "f"), ("open", "f")]


def test_only_calls_that_change_or_flush_the_directory_are_handed_out(tmp_path):
    directory = tmp_path / "watched"
    directory.mkdir()

    def body():
        file = os.open("f", os.O_RDWR | os.O_CREAT)
        os.write(file, b"data")
        mapping = mmap.mmap(file, 4)
        mapping.flush()
        os.fchmod(file, 0o600)
        os.fdatasync(file)
        os.close(file)
        os.close(os.open("f", os.O_RDONLY))
        os.symlink("f", "link")
        os.makedirs(directory, exist_ok=True)
        (tmp_path / "outside").write_bytes(b"data")
        kept_open.append(mapping)

    kept_open = []
    on_file = [(action, "f") for action in ("open", "write", "flush", "flush", "close")]
    assert calls_of(body, directory) == [*on_file, ("link", "link")]
