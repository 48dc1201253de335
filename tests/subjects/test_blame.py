"""A saver is blamed only for what it did. Beside each excuse is a saver that it must not excuse."""

import errno
import functools
import itertools
import os
import signal
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import torch

from durabench.banks.shapes import bank_spec
from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB, MIB
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.strategies.libraries import save_file
from durabench.strategies.user import class_spec
from durabench.subjects.blame import NotToBlameError, Workplace
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import Program
from durabench.subjects.resume import save_failed
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes import patience
from durabench.system.processes.children import ChildError, call_forked, forked
from tests.engines.block.subjects import Replacing
from tests.support.buggy import Sound
from tests.support.limited_fuse import limited_filesystem
from tests.support.searches import directory, found_by, outcomes, planned
from tests.support.small_mounts import small_tmpfs

BANK = bank_spec("mixed", 256 * KIB)
#: The control run saves steps 0 to 2, and the restarted job saves step 3.
FIRST_SAVE, WRITER, NEXT_SAVE = 0, 2, 3
STAGES = {FIRST_SAVE: Verdict.LOST, WRITER: Verdict.STUCK, NEXT_SAVE: Verdict.STUCK}


def control(spec, storage, timeout_s=None, ranks=1):
    subject = StrategySubject(spec, BANK, steps=2, timeout_s=timeout_s, hosts=(0,) * ranks)
    (outcome,) = outcomes(found_by(planned(LiveEngine(), subject, Fault.NONE, storage)))
    return outcome


def saver_that(act, at_step):
    """A sound saver, which calls ``act`` with its directory before one step."""

    class Saver(Sound):
        def save(self, state, step):
            if step == at_step:
                act(self.directory)
            super().save(state, step)

    return class_spec("saver", Saver)


def fill(path):
    with suppress(OSError), open(path, "wb", buffering=0) as file:
        while True:
            file.write(bytes(MIB))


def spin(*_):
    while True:
        pass


@pytest.fixture
def mount(tmp_path):
    with small_tmpfs(tmp_path / "mount", "size=48m,nr_inodes=200") as point:
        yield point


@pytest.mark.parametrize("step", STAGES)
def test_a_full_target_is_blamed_on_the_saver_only_if_it_filled_it(mount, step):
    own = control(saver_that(lambda folder: fill(folder / "junk"), step), directory(mount))
    assert own.verdict is STAGES[step]
    other = control(saver_that(lambda _: fill(mount / "another job"), step), directory(mount))
    assert (other.verdict, other.reason) == (Verdict.UNTESTED, Reason.TARGET_FULL)
    assert "The target is full" in other.detail
    assert str(mount) not in other.detail


def test_a_full_target_is_recognised_when_torch_gives_no_errno(mount):
    def act(folder):
        fill(mount / "another job")
        torch.save(torch.ones(MIB), folder / "by path.pt")

    assert control(saver_that(act, WRITER), directory(mount)).reason is Reason.TARGET_FULL


@pytest.mark.parametrize("own", [True, False])
def test_a_target_with_no_inode_left_is_full(mount, own):
    def act(folder):
        for number in range(200):
            (folder if own else mount).joinpath(str(number)).touch()

    outcome = control(saver_that(act, WRITER), directory(mount))
    assert outcome.verdict is (Verdict.STUCK if own else Verdict.UNTESTED)


def test_a_full_temporary_directory_is_not_the_savers_doing(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(mount))
    fill(mount / "another job")
    stages = saver_that(lambda _: (mount / "staged").write_bytes(bytes(MIB)), WRITER)
    assert "temporary directory is full" in control(stages, directory(tmp_path)).detail
    assert control(saver_that(lambda _: 1 / 0, WRITER), directory(tmp_path)).verdict.unsafe


def test_a_full_target_does_not_excuse_a_loader(mount):
    class CannotLoad(Sound):
        def load(self):
            fill(mount / "another job")
            raise ValueError("torn")

    spec = replace(class_spec("saver", CannotLoad), stateless=True)
    assert control(spec, directory(mount)).verdict is Verdict.LOST


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("step", STAGES)
@pytest.mark.parametrize(
    "shortage",
    [no_space, lambda: bytes(1 << 60), lambda: os.kill(os.getpid(), signal.SIGKILL)],
    ids=["space", "memory", "killed"],
)
def test_a_shortage_is_the_savers_only_if_it_comes_again(tmp_path, step, shortage):
    def once(_):
        if not (tmp_path / "seen").exists():
            (tmp_path / "seen").touch()
            shortage()

    assert control(saver_that(once, step), directory(tmp_path)).verdict is Verdict.UNTESTED
    always = saver_that(lambda _: shortage(), step)
    assert control(always, directory(tmp_path)).verdict is STAGES[step]


@contextmanager
def busy_core():
    """Keep one core busy, and yield a function by which a saver comes last in the queue for it."""
    core = {min(os.sched_getaffinity(0))}

    def give_way():
        # Priorities count only within a session if the kernel groups processes by session.
        with suppress(OSError), open("/proc/self/autogroup", "w") as group:
            group.write("19")
        os.sched_setaffinity(0, core)
        os.nice(19)

    with forked(lambda _: (os.sched_setaffinity(0, core), spin())):
        yield give_way


@pytest.mark.parametrize("step", [WRITER, NEXT_SAVE])
def test_time_spent_waiting_for_a_core_is_not_a_hang(tmp_path, step):
    def outlasts_its_limit(_):
        give_way()
        until_s = time.monotonic() + 0.7
        while time.monotonic() < until_s:
            pass
        os.sched_setaffinity(0, cores)
        os.nice(-19)

    if os.geteuid():
        pytest.skip("Taking a priority back takes root.")
    cores = os.sched_getaffinity(0)
    with busy_core() as give_way:
        outcome = control(saver_that(outlasts_its_limit, step), directory(tmp_path), timeout_s=0.5)
    assert outcome.verdict is Verdict.INTACT


@pytest.mark.parametrize("step", [WRITER, NEXT_SAVE])
@pytest.mark.parametrize("hang", [lambda _: time.sleep(60), spin], ids=["sleeps", "spins"])
def test_a_saver_that_really_hangs_is_blamed(tmp_path, step, hang):
    outcome = control(saver_that(hang, step), directory(tmp_path), timeout_s=0.3)
    assert (outcome.verdict, "hung for 0.3 s" in outcome.detail) == (STAGES[step], True)


def test_a_saver_that_never_gets_its_time_is_untested(tmp_path, monkeypatch):
    monkeypatch.setattr(patience, "_LEAST_EXTRA_S", 0)
    with busy_core() as give_way:
        outcome = control(saver_that(lambda _: spin(give_way()), WRITER), directory(tmp_path), 0.3)
    assert (outcome.verdict, outcome.reason) == (Verdict.UNTESTED, Reason.MACHINE_TROUBLE)
    assert "--timeout" in outcome.detail


def test_a_timed_save_that_is_kept_waiting_is_untested(tmp_path):
    def judged(save):
        with pytest.raises(ChildError) as raised:
            call_forked(save, 0.3)
        return save_failed(raised.value, Workplace(tmp_path, MIB, MIB)).verdict

    with busy_core() as give_way:
        assert judged(lambda: spin(give_way())) is Verdict.UNTESTED
    assert judged(lambda: time.sleep(60)) is Verdict.STUCK


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*arguments, **options)

    return wrapper


def older_release(state):
    raise AssertionError("It takes fewer arguments than the adapter passes.")


def buggy_release(state, path):
    older_release(state, path)


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        (older_release, (Verdict.UNTESTED, Reason.HARNESS_FAILED)),
        (logged(older_release), (Verdict.UNTESTED, Reason.HARNESS_FAILED)),
        (buggy_release, (Verdict.LOST, Reason.WRITER_FAILED)),
        (logged(buggy_release), (Verdict.LOST, Reason.WRITER_FAILED)),
    ],
)
def test_an_adapters_mistake_is_not_the_librarys(tmp_path, monkeypatch, library, expected):
    monkeypatch.setattr(save_file, "save_file", library)
    outcome = control(save_file.spec(), directory(tmp_path))
    assert (outcome.verdict, outcome.reason) == expected
    assert "takes 1 positional argument" in outcome.detail


def test_the_facts_of_a_failure_come_through_from_one_of_several_ranks(tmp_path, monkeypatch):
    class FailsInTheWriter(save_file.SaveFile):
        def save(self, state, step):
            if step == WRITER:
                super().save(state, step)

    monkeypatch.setattr(save_file, "save_file", older_release)
    outcome = control(class_spec("saver", FailsInTheWriter), directory(tmp_path), ranks=2)
    assert (outcome.reason, "(rank " in outcome.detail) == (Reason.HARNESS_FAILED, True)


def test_an_adapters_mistake_in_loading_is_no_loss(tmp_path, monkeypatch):
    subject = StrategySubject(save_file.spec(), BANK)
    subject.prepare(tmp_path)
    monkeypatch.setattr(save_file, "load_file", lambda: None)
    with pytest.raises(NotToBlameError, match="adapter"):
        subject.judge(tmp_path, b"")


def test_the_same_mistake_in_a_users_class_is_its_own(tmp_path):
    mistaken = saver_that(lambda folder: older_release(folder, no_dist=True), FIRST_SAVE)
    assert control(mistaken, directory(tmp_path)).verdict is Verdict.LOST


def test_an_error_that_no_refused_call_gave_is_the_savers_own(tmp_path):
    def refused(_):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), "model.tmp")

    def found(act, *calls):
        reasons = dict.fromkeys(calls, os.strerror(errno.EPERM))
        return control(saver_that(act, FIRST_SAVE), replace(directory(tmp_path), refused=reasons))

    assert found(refused, "link", "chmod").verdict is Verdict.LOST
    assert found(refused).verdict is found(lambda _: 1 / 0, "chmod").verdict is Verdict.LOST


def test_a_call_that_a_mount_does_not_implement_needs_no_probe(open_path):
    labels = saver_that(lambda folder: os.setxattr(folder, "user.step", b"0"), FIRST_SAVE)
    with limited_filesystem(open_path, refuse=(), lifetime_s=60) as point:
        assert control(labels, directory(point)).verdict is Verdict.UNSUPPORTED


def checked(command, folder, workspace, limit_s=30):
    """Return the verdict of an audit's check."""
    folder.mkdir(exist_ok=True)
    try:
        return Program("", "true", command, workspace, limit_s).judge(folder, b"").verdict
    except NotToBlameError as error:
        return error.code


def test_an_audits_check_is_not_failed_by_a_full_target(mount, tmp_path):
    fill(mount / "another job")
    writes = "head -c 1000000 /dev/zero > {dir}/resumed"
    assert checked(writes, mount / "job", tmp_path) is Reason.TARGET_FULL
    assert checked("cat {dir}/absent", mount / "job", tmp_path) is Verdict.FAILED


def test_an_audits_check_that_is_killed_fails_only_if_that_happens_again(tmp_path):
    once = "test -e {dir}/seen || { touch {dir}/seen; sh -c 'kill -9 $$'; }"
    assert checked(once, tmp_path / "job", tmp_path) is Reason.MACHINE_TROUBLE
    assert checked("kill -9 $$", tmp_path / "job", tmp_path) is Verdict.FAILED


def test_an_audits_check_is_not_failed_by_a_busy_core(tmp_path):
    last_in_queue = f"exec setsid taskset -c {min(os.sched_getaffinity(0))} nice -n 19"
    starved = f"{last_in_queue} sh -c 'echo 19 > /proc/self/autogroup; while :; do :; done'"
    with busy_core():
        assert checked(starved, tmp_path / "job", tmp_path, limit_s=0.3) is Reason.MACHINE_TROUBLE
    assert checked("exec sleep 60", tmp_path / "job", tmp_path, limit_s=0.3) is Verdict.FAILED


def test_trouble_in_the_middle_of_a_search_leaves_the_trial_of_its_earlier_states(tmp_path):
    def judge(folder, output):
        if next(judged):
            raise NotToBlameError("The target is full.", "Free some space.")
        return Judgement(Verdict.LOST)

    subject, judged = Replacing("overwrite", KIB, steps=1), itertools.count()
    subject.judge = judge
    lost, trial, ending = found_by(planned(LiveEngine(), subject, Fault.KILL, directory(tmp_path)))
    assert (lost.trial, trial.states_tried, ending.verdict) == (trial.id, 1, Verdict.UNTESTED)


def test_a_loader_that_runs_out_of_memory_and_discards_the_file_has_lost_it(tmp_path):
    class Discards(Sound):
        def load(self):
            if files := list(self.directory.iterdir()):
                list(map(os.unlink, files))
                raise MemoryError

    spec = replace(class_spec("saver", Discards), stateless=True)
    assert control(spec, directory(tmp_path)).verdict is Verdict.LOST


def test_a_save_that_makes_calls_for_ever_is_stuck(tmp_path):
    def act(folder):
        while True:
            (folder / "waiting").write_bytes(b"x")
            time.sleep(0.02)

    outcome = control(saver_that(act, WRITER), directory(tmp_path), timeout_s=0.2)
    assert (outcome.verdict, "hung for 2 s" in outcome.detail) == (Verdict.STUCK, True)
