"""How fast the block engine judges crash states, against a bare loop of ``mount`` and ``umount``."""

import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.block.needs import check_available
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.records.verdicts import Verdict
from durabench.storage.filesystems import make_filesystem, parse_filesystem
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject
from durabench.system.linux import loops, mounts
from durabench.system.processes.heap import prepare_to_fork_often
from durabench.system.scratch.folders import scratch_folder
from tests.support.searches import found_by, outcomes, planned_cuts

pytestmark = pytest.mark.targets

EXT4 = parse_filesystem("ext4")
SIZE_BYTES = 4 * MIB


class NeverTheSame(StrategySubject):
    """No verdict can be reused: every state pays for torch's load, the next save and its load."""

    def promised(self, output):
        return (super().promised(output), _Unequal())


class _Unequal:
    def __eq__(self, other):
        return False


def by_commands(image, point):
    subprocess.run(["mount", "-o", "loop", image, point], check=True, timeout=60)
    subprocess.run(["umount", point], check=True, timeout=60)


def by_system_calls(image, point):
    with loops.attached(image) as loop, mounts.mounted("ext4", str(loop.path), (), point):
        pass


def bare_mounts_per_s(scratch, mount_and_unmount, count=100):
    """Of a clean image, with no journal to replay and nothing read."""
    image, point = scratch / "bare", scratch / "point"
    point.mkdir(exist_ok=True)
    with image.open("wb") as file:
        file.truncate(512 * MIB)
    with loops.attached(image) as loop:
        make_filesystem(EXT4, loop)
    started_s = time.perf_counter()
    for _ in range(count):
        mount_and_unmount(image, point)
    return count / (time.perf_counter() - started_s)


def judged_per_s(subject, scratch):
    """Over the whole search: making the filesystem and recording the trials count too."""
    started_s = time.perf_counter()
    verdicts = [o.verdict for o in outcomes(found_by(planned_cuts(subject, "ext4", scratch)))]
    assert set(verdicts) == {Verdict.INTACT}
    return len(verdicts) / (time.perf_counter() - started_s)


@contextmanager
def on_one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("saving", "least_ratio"),
    [(StrategySubject, 1.0), (NeverTheSame, 0.25)],
    ids=["as-shipped", "loader-on-every-state"],
)
def test_states_judged_per_second(benchmark, durabench_dirs, saving, least_ratio):
    try:
        check_available(EXT4)
    except UntestableError as error:
        pytest.skip(str(error))
    subject = saving(resolve("rename+fsync+dirsync"), bank_spec("mixed", SIZE_BYTES))
    prepare_to_fork_often()
    with scratch_folder(durabench_dirs[0]) as scratch:
        before = bare_mounts_per_s(scratch, by_commands)
        judged = benchmark.pedantic(judged_per_s, (subject, scratch), rounds=1)
        with on_one_core():
            alone = judged_per_s(subject, scratch)
        bare = (before + bare_mounts_per_s(scratch, by_commands)) / 2
        floor = bare_mounts_per_s(scratch, by_system_calls)
    benchmark.extra_info["mount_calls_per_s"] = floor
    benchmark.extra_info.update(states_per_s=judged, bare_mounts_per_s=bare, ratio=judged / bare)
    print(f"\n{judged:.1f} states/s, {bare:.1f} bare mounts/s, ratio {judged / bare:.2f}")
    benchmark.extra_info.update(one_core_states_per_s=alone, one_core_ratio=alone / bare)
    print(f"{alone:.1f} states/s on one core, ratio {alone / bare:.2f}")
    print(f"{floor:.1f} mounts/s by system calls alone, with no command started")
    assert judged / bare >= least_ratio
