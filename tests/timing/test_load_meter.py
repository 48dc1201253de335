"""The meter tells other work from our own. These tests hold however busy the machine already is."""

import os
import sys
import time
from dataclasses import replace

import pytest

from durabench.records.schema import Baseline, Timing
from durabench.records.sizes import KIB, MIB
from durabench.records.speed.busy_rounds import Competitor, competitors
from durabench.storage.filesystems import parse_filesystem
from durabench.storage.images import image_target
from durabench.system.processes.children import call_forked, forked
from durabench.system.processes.teams import Team, local_team
from durabench.system.usage import Usage, Used
from durabench.timing.load_meter import Devices, LoadMeter, load_between
from tests.engines.block.subjects import require
from tests.support.commands import durabench, records

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps these counts.")

BURN_S = 0.3
#: Each count is rounded to a tick, and the machine's are sampled.
LEAST_SEEN_S = BURN_S / 2


def burn():
    end_s = time.process_time() + BURN_S
    while time.process_time() < end_s:
        sum(range(1000))


def write_files(directory, count, size_bytes):
    for number in range(count):
        with (directory / str(number)).open("wb") as file:
            file.write(bytes(size_bytes))
            file.flush()
            os.fsync(file.fileno())


def measured(work, target, directory, *, ours):
    """Return the load during ``work``, which a child of the meter's process does, or else a stranger."""

    def watch(channel):
        meter = LoadMeter(Team(), target, directory)
        channel.send("watching")
        (directory / "log").write_text("Every round writes something.")
        if ours:
            call_forked(work, 60)
        channel.receive()
        channel.send(meter.take())

    with forked(watch) as watcher:
        watcher.receive(60)
        if not ours:
            work()
        watcher.channel.send("done")
        return watcher.receive(60)


def test_a_strangers_processor_time_is_load_and_a_childs_is_not(tmp_path):
    assert measured(burn, tmp_path, tmp_path, ours=False).other_cpu_s > LEAST_SEEN_S
    load = measured(burn, tmp_path, tmp_path, ours=True)
    assert load.own_cpu_s > LEAST_SEEN_S
    assert load.other_cpu_s < load.cores * load.window_s - LEAST_SEEN_S


def test_another_ranks_work_is_ours(tmp_path):
    def follow(team):
        # Rank 0 is this rank's parent, so it could not count that one as its own by descent.
        meter = LoadMeter(team, tmp_path, tmp_path)
        team.gather(meter.pause().own_cpu_s)

    def lead():
        with local_team(2, follow) as team:
            meter = LoadMeter(team, tmp_path, tmp_path)
            burn()
            meter.pause()
            return team.gather(None)[1]

    assert call_forked(lead, 120) > LEAST_SEEN_S


@pytest.fixture
def private_disk(tmp_path, request):
    """A directory on a loop device, which nothing else on the machine writes to."""
    require(request.param.partition(":")[0])
    with image_target(tmp_path, parse_filesystem(request.param), 512 * MIB, reserve=False) as path:
        yield path


@pytest.mark.parametrize("private_disk", ["ext4"], indirect=True)
@pytest.mark.parametrize("ours", [True, False])
def test_only_a_strangers_writes_make_the_disk_busy(private_disk, ours):
    def work():
        write_files(private_disk, 1, 32 * MIB)

    load = measured(work, private_disk, private_disk, ours=ours)
    assert (Competitor.DISK_USERS in competitors(load)) is not ours
    assert max(load.own_io_bytes, load.other_io_bytes) > 30 * MIB


@pytest.mark.parametrize("private_disk", ["ext4:data=journal", "btrfs"], indirect=True)
def test_the_journal_commits_that_we_cause_are_ours(private_disk):
    load = measured(
        lambda: write_files(private_disk, 80, 4 * KIB), private_disk, private_disk, ours=True
    )
    assert load.other_io_bytes < MIB


@pytest.mark.parametrize("private_disk", ["ext4"], indirect=True)
def test_what_an_image_passes_on_to_its_disk_is_ours(private_disk):
    with image_target(private_disk, parse_filesystem("ext4"), 32 * MIB, reserve=False) as inner:
        load = measured(lambda: write_files(inner, 1, 24 * MIB), private_disk, inner, ours=True)
    assert load.own_io_bytes >= 24 * MIB
    assert load.other_io_bytes < 4 * MIB


IDLE = Usage("host", 0, {0: Used()}, {("pid", 1): Used()}, {9: 0}, 0, {"vda": 0})


@pytest.mark.parametrize(
    ("kernel_threads_s", "other_s"), [({9: 4, 10: 2}, 0), ({9: 0}, 6), (None, 0)]
)
def test_the_kernels_threads_are_not_load(kernel_threads_s, other_s):
    """Writeback and loop devices run in them. A container, where they cannot be seen, has ``None``."""
    cores, own = {0: Used(user_s=1, system_s=8)}, {("pid", 1): Used(user_s=1, system_s=2)}
    after = replace(IDLE, at_s=10, cores=cores, own=own, kernel_threads_s=kernel_threads_s)
    assert load_between(IDLE, after, Devices()).other_cpu_s == other_s


@pytest.mark.parametrize(("own_bytes", "other_bytes"), [(MIB, 2 * MIB), (0, None)])
def test_a_kernel_that_does_not_count_our_io_shows_no_busy_disk(own_bytes, other_bytes):
    own = {("pid", 1): Used(written_bytes=own_bytes)}
    after = replace(IDLE, at_s=1, own=own, device_bytes={"vda": 3 * MIB})
    assert load_between(IDLE, after, Devices(disks=["vda"])).other_io_bytes == other_bytes


def test_every_round_of_a_real_run_has_its_load(tmp_path):
    flags = ["--size", "1MiB", "--rounds", 1, "--strategy", "overwrite", "--fault", "none"]
    done = durabench("run", *flags, "--sustain", "0.2s", "--out", "out.jsonl", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    plain, first_sustained, *_ = records(tmp_path / "out.jsonl", Timing)
    assert (plain.sustained_at_s, first_sustained.sustained_at_s is None) == (None, False)
    assert plain.load.window_s > plain.durable_s + plain.restore_s
    assert first_sustained.load.window_s > first_sustained.durable_s
    raw = records(tmp_path / "out.jsonl", Baseline)[0]
    assert raw.load.window_s > raw.write_s + raw.flush_s
