"""The trace gives the real directory whichever way it was written, or the run is untested."""

import ctypes
import errno
import fcntl
import os
import platform
import shutil
import signal
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from durabench.engines.model import replay
from durabench.engines.model.runs import check_available
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Outcome
from durabench.records.verdicts import Fault, Verdict
from durabench.system.processes.children import call_forked
from tests.engines.model.subjects import (
    PAGE,
    Script,
    explored,
    findings,
    flush,
    put,
    snapshot,
    trial,
)
from tests.support.searches import outcomes, verdict

LIBC = ctypes.CDLL(None, use_errno=True)
CREATE = os.O_RDWR | os.O_CREAT


def shared_offsets():
    first = os.open("f", CREATE)
    os.write(first, b"a")
    os.write(os.dup(first), b"b")
    if (pid := os.fork()) == 0:
        os.write(first, b"c")
        os._exit(0)
    os.waitpid(pid, 0)
    os.lseek(first, 1, os.SEEK_CUR)
    os.write(first, b"d")


def appends():
    file = os.open("old", os.O_WRONLY | os.O_APPEND)
    os.write(file, b"1")
    os.pwrite(file, b"2", 0)
    os.pwritev(os.open("old", os.O_WRONLY), [b"3"], 0, os.RWF_APPEND)


def vectors():
    file = os.open("f", CREATE)
    os.writev(file, [b"a", b"bc"])
    os.pwritev(file, [b"X", b"Y"], 4)
    os.pwritev(file, [b"d"], -1, os.RWF_DSYNC)


def resizes():
    os.truncate("old", 2)
    file = os.open("old", os.O_RDWR)
    os.ftruncate(file, 4)
    os.posix_fallocate(file, 0, 6)


def punches():
    file = os.open("old", os.O_RDWR)
    assert LIBC.fallocate(file, 3, ctypes.c_long(1), ctypes.c_long(100)) == 0


def copies():
    source, file = os.open("old", os.O_RDONLY), os.open("f", CREATE)
    os.sendfile(file, source, 1, 2)
    os.copy_file_range(source, file, 3, 0, 3)
    reading, writing = os.pipe()
    os.write(writing, b"p")
    os.splice(reading, file, 1)


def unnamed():
    file = os.open(".", os.O_TMPFILE | os.O_WRONLY)
    os.write(file, b"early")
    os.link(f"/proc/self/fd/{file}", "f", src_dir_fd=file, follow_symlinks=True)
    os.write(file, b" late")


def links():
    os.link("old", "hard")
    os.symlink("made", "soft")
    put("soft", b"through")
    put("hard", b"both")


def deleted_while_open():
    file = os.open("old", os.O_WRONLY)
    os.unlink("old")
    put("old", b"new")
    os.write(file, b"gone")


def moves():
    os.makedirs("a/b")
    inner = os.open("a/b", os.O_RDONLY)
    os.rename("a", "c")
    os.rename("old", "../moved", dst_dir_fd=inner)
    os.fchdir(inner)
    put("./../b/f", b"1")


def exchanges():
    os.mkdir("d")
    assert LIBC.renameat2(-100, b"old", -100, b"d", 2) == 0


def replaces_the_directory():
    here = os.getcwd()
    os.mkdir(f"{here}.new")
    put(f"{here}.new/f", b"1")
    shutil.rmtree(here)
    os.rename(f"{here}.new", here)


def failed_calls():
    for call in (
        lambda: os.rename("none", "f"),
        lambda: os.mkdir("old"),
        lambda: os.write(99, b""),
    ):
        with pytest.raises(OSError, match="Errno"):
            call()
    assert LIBC.rename(None, None) == -1
    put("f", b"")


def shell():
    command = (
        "echo a > f; echo b >> f; cp -p f g; mv g h; ln -s h i; cat f h | tee j >/dev/null; rm old"
    )
    subprocess.run(["sh", "-ec", command], check=True)


def threads():
    file = os.open("f", CREATE)
    workers = [threading.Thread(target=os.write, args=(file, b"x" * 100)) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def signals():
    signal.signal(signal.SIGUSR1, lambda *_: put("f", b"signalled"))
    signal.raise_signal(signal.SIGUSR1)


OLD = {"old": b"old"}
WAYS = {
    shared_offsets: OLD | {"f": b"abc\0d"},
    appends: {"old": b"old123"},
    vectors: OLD | {"f": b"abcdXY"},
    resizes: {"old": b"ol\0\0\0\0"},
    punches: {"old": b"o\0\0"},
    copies: OLD | {"f": b"ldpold"},
    unnamed: OLD | {"f": b"early late"},
    links: {"old": b"both", "hard": b"both", "soft": "made", "made": b"through"},
    deleted_while_open: {"old": b"new"},
    moves: {"c": None, "c/b": None, "c/moved": b"old", "c/b/f": b"1"},
    exchanges: {"old": None, "d": b"old"},
    replaces_the_directory: {"f": b"1"},
    failed_calls: OLD | {"f": b""},
    shell: {"f": b"a\nb\n", "h": b"a\nb\n", "i": "h", "j": b"a\nb\na\nb\n"},
    threads: OLD | {"f": b"x" * 800},
    signals: OLD | {"f": b"signalled"},
}


@pytest.mark.parametrize("body", WAYS, ids=lambda body: body.__name__)
def test_the_first_and_last_kills_leave_what_the_run_found_and_left(tmp_path, body):
    script = explored(tmp_path, body, lambda: put("old", b"old"), Fault.KILL)
    assert script.after() == [WAYS[body]]
    assert (b"", OLD) in script.seen


def test_a_move_from_another_filesystem_is_a_copy_with_its_data(tmp_path):
    data = os.urandom(3 * PAGE)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        if os.stat(elsewhere).st_dev == tmp_path.stat().st_dev:
            pytest.skip("needs two filesystems")

        def body():
            put(f"{elsewhere}/staged", data, sync=True)
            shutil.move(f"{elsewhere}/staged", "f")

        script = explored(tmp_path, body, lambda: put("f", b"old"), Fault.KILL)
    held = {files["f"] for _, files in script.seen}
    assert {b"old", b"", data} < held
    assert all(data.startswith(part) for part in held - {b"old"})


def test_modes_times_and_hard_links_come_through(tmp_path):
    def body():
        for name in ("z", "a", "m"):
            put(name, b"1")
        os.chmod("a", 0o400)
        os.link("m", "n")

    def look(directory):
        return {path.name: path.stat() for path in directory.iterdir()}

    (last,) = explored(tmp_path, body, fault=Fault.KILL, look=look).after()
    assert last["z"].st_mtime_ns <= last["a"].st_mtime_ns <= last["m"].st_mtime_ns
    assert last["a"].st_mode & 0o777 == 0o400
    assert last["m"].st_ino == last["n"].st_ino


def test_output_is_a_raw_terminal_and_any_amount_comes_through(tmp_path):
    def body():
        assert os.isatty(script.output)
        put("f", b"1")
        with open(script.output, "wb", closefd=False) as terminal:
            terminal.write(b"x" * 200_000 + b"\r\x03\n")

    script = Script(body)
    findings(script, tmp_path, Fault.KILL)
    assert script.seen[0][0] == b"x" * 200_000 + b"\r\x03\ndone\n"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_strace_sees_the_same_calls(tmp_path):
    command = "echo a > f; sync f; mkdir d; mv f d/g; sync d; ln d/g h; rm d/g; sync -d h"
    (tmp_path / "by-strace").mkdir()
    log = tmp_path / "log"
    strace = ["strace", "-fqqz", "-o", log, "-e", "signal=none"]
    strace += ["-e", "trace=/^(write|f.*sync|mkdir.*|rename.*|link.*|unlink.*)$"]
    subprocess.run([*strace, "sh", "-ec", command], cwd=tmp_path / "by-strace", check=True)
    actions = {"wri": "write", "fsy": "flush", "fda": "flush", "mkd": "mkdir"}
    actions |= {"ren": "rename", "lin": "link", "unl": "delete"}
    expected = [actions[line.split()[1][:3]] for line in log.read_text().splitlines()]
    script = Script(lambda: subprocess.run(["sh", "-ec", command], check=True))
    events = trial(findings(script, tmp_path, Fault.KILL)).events
    assert len(expected) == 8
    assert [event.action for event in events if event.action != "open"] == expected


AWKWARD = [
    "a b",
    "q\"'",
    "line\nbreak",
    "模型.pt",
    "نموذج",
    "\\x41",
    "f (deleted)",
    "-",
    "\udcff\x1b",
]
NAMES = st.one_of(
    st.sampled_from(AWKWARD),
    st.text(min_size=1, max_size=20)
    .map(lambda text: text.encode(errors="replace"))
    .map(os.fsdecode),
    st.binary(min_size=1, max_size=255).map(os.fsdecode),
).filter(lambda name: name not in (".", "..") and not {"/", "\0"} & set(name))


@settings(
    derandomize=True,
    max_examples=10,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(NAMES, min_size=3, max_size=3, unique=True))
def test_any_name_comes_through_to_the_result_and_the_replay(tmp_path, names):
    check_names(tmp_path, *names)


@pytest.mark.parametrize("first", range(0, len(AWKWARD), 3))
def test_awkward_names_come_through(tmp_path, first):
    check_names(tmp_path, *AWKWARD[first : first + 3])


def check_names(tmp_path, folder, staged, final):
    def body():
        os.mkdir(folder)
        put(staged, b"data", sync=True)
        os.rename(staged, f"{folder}/{final}")
        os.symlink(folder, final)

    # Only a state that fails is kept for replay.
    script, recordings = Script(body, check=lambda files: False), tmp_path / "recordings"
    found = findings(script, tmp_path, Fault.KILL, recordings=recordings)
    expected = {folder: None, f"{folder}/{final}": b"data", final: folder}
    assert script.after() == [expected]
    assert trial(found).model_dump_json()
    assert all(outcome.point.isprintable() for outcome in outcomes(found))
    stored = Outcome.model_validate_json(found[0].model_dump_json())
    with replay.rebuilt(stored, recordings, tmp_path) as state:
        assert snapshot(state.directory) == expected
        assert all(line.isprintable() for line in state.operations)


def raises():
    put("f", b"1")
    raise RuntimeError("boom")


def dies():
    put("f", b"1")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda: os.mkfifo("f"), "is a pipe"),
        (lambda: flush("."), "wrote nothing"),
        (raises, "raised RuntimeError: boom"),
        (dies, "died of signal 9"),
        (lambda: os._exit(0), "exited with status 0"),
    ],
)
@pytest.mark.parametrize("fault", [Fault.KILL, Fault.POWER_CUT])
def test_what_cannot_be_followed_is_untested(tmp_path, body, reason, fault):
    (outcome,) = findings(Script(body), tmp_path, fault)
    assert outcome.verdict is Verdict.UNTESTED
    assert reason in outcome.detail
    assert not list(tmp_path.iterdir())


def test_a_write_by_a_stranger_is_untested(tmp_path):
    stranger = subprocess.Popen(
        ["sh", "-c", 'read place; echo 1 > "$place/f"; echo'],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def body():
        put("mine", b"1")
        os.write(stranger.stdin.fileno(), os.getcwdb() + b"\n")
        os.read(stranger.stdout.fileno(), 1)

    with stranger:
        (outcome,) = findings(Script(body), tmp_path)
    assert outcome.verdict is Verdict.UNTESTED
    assert "'f' is there too" in outcome.detail


def test_a_hang_is_untested_and_leaves_no_process(tmp_path):
    def body():
        sleeper = subprocess.Popen(["sleep", "60"], start_new_session=True)
        (tmp_path / "pid").write_text(str(sleeper.pid))
        time.sleep(60)

    (outcome,) = findings(Script(body, timeout_s=1.0), tmp_path)
    assert "hung for 1 s" in outcome.detail
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_writer_that_never_ends_is_stopped(tmp_path):
    def body():
        while True:
            put("f", b"1")
            time.sleep(0.01)

    (outcome,) = findings(Script(body, timeout_s=0.2), tmp_path)
    assert outcome.verdict is Verdict.UNTESTED


def test_a_thread_that_is_still_writing_at_the_end_does_not_spoil_the_trace(tmp_path):
    def log():
        while True:
            os.write(file[0], b"x" * PAGE)

    def body():
        file.append(os.open("log", CREATE))
        threading.Thread(target=log).start()
        while not os.fstat(file[0]).st_size:
            time.sleep(0.001)

    file = []
    assert verdict(findings(Script(body), tmp_path, Fault.KILL)) is Verdict.INTACT


def test_locks_are_the_subjects_own(tmp_path):
    def body():
        file = os.open("f", CREATE)
        fcntl.lockf(file, fcntl.LOCK_EX)
        os.write(file, b"1")
        assert f" {os.getpid()} " in Path(f"/proc/self/fdinfo/{file}").read_text()

    assert explored(tmp_path, body, fault=Fault.KILL).after() == [{"f": b"1"}]


def test_bad_input_crosses_over(tmp_path):
    def body():
        raise BadInputError("No such command.")

    with pytest.raises(BadInputError, match="No such command"):
        findings(Script(body), tmp_path)


def test_a_sandbox_that_refuses_ptrace_is_told_with_the_remedy(tmp_path):
    def sandboxed():
        number = {"x86_64": 101, "aarch64": 117}[platform.machine()]
        lines = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | errno.EPERM)]
        lines.append((6, 0, 0, 0x7FFF0000))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
        LIBC.prctl(38, 1, 0, 0, 0)
        assert LIBC.prctl(22, 2, struct.pack("HP", len(lines), ctypes.addressof(code)), 0, 0) == 0
        with pytest.raises(UntestableError, match=r"ptrace: Operation not permitted.*SYS_PTRACE"):
            check_available()
        return findings(Script(lambda: put("f", b"1")), tmp_path)

    (outcome,) = call_forked(sandboxed, 60)
    assert outcome.verdict is Verdict.UNTESTED
