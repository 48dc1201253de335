"""The commands on network mounts that durabench serves itself."""

import os
import signal
import subprocess
import time
from dataclasses import replace

import psutil
import pytest

from durabench.records.cells import Level
from durabench.records.errors import BadInputError
from durabench.records.schema import Timing
from durabench.records.verdicts import DEFAULT_FAULTS, MOUNT_FAULTS, NAMED_FAULTS, Fault, Verdict
from durabench.report.load.results import load_results
from durabench.runs.execute import execute
from durabench.runs.planning import plan_crash, plan_run
from durabench.runs.request import Request
from durabench.storage.mounts.table import SERVICES
from durabench.system.processes.children import call_forked
from tests.engines.block.subjects import is_alive, left_behind
from tests.support.commands import UNSURVEYED, durabench, each, environment, records, verdict
from tests.support.served import require_service

CAREFUL = "rename+fsync+dirsync"


@pytest.fixture
def lacks_sshfs(monkeypatch):
    kind = replace(SERVICES["sshfs"], programs={"no-such-client": "its-package"})
    monkeypatch.setitem(SERVICES, "sshfs", kind)


def planned_faults(tmp_path, **flags):
    """In a child, because a plan with a served mount takes a mount namespace of its own."""
    request = Request(strategies=["rename"], size="64KiB", **flags)
    return call_forked(lambda: plan_crash(request, scratch=tmp_path).searches.faults, 60)


def test_a_mount_adds_its_faults_to_the_default_and_to_all(tmp_path, lacks_sshfs):
    served = {"filesystems": ["SSHFS"]}
    assert planned_faults(tmp_path, **served) == (*DEFAULT_FAULTS, *MOUNT_FAULTS)
    assert set(planned_faults(tmp_path, faults=["all"], **served)) == set(Fault) - {Fault.NONE}
    assert planned_faults(tmp_path, faults=["kill"], **served) == (Fault.KILL,)
    assert planned_faults(tmp_path, faults=["all"]) == (*DEFAULT_FAULTS, *NAMED_FAULTS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"faults": ["client-loss"]}, "needs a network mount"),
        ({"filesystems": ["ssfs"]}, "Did you mean sshfs"),
        ({"filesystems": ["rclone:cache-dir=kept"]}, "durabench settles itself"),
        ({"filesystems": ["s3fs:a b"]}, "not an option"),
    ],
)
def test_bad_flags_are_refused(tmp_path, flags, message):
    with pytest.raises(BadInputError, match=message):
        planned_faults(tmp_path, **flags)


def test_an_option_that_the_client_refuses_is_bad_input(tmp_path):
    require_service("sshfs")
    with pytest.raises(BadInputError, match=r"did not start.*no_such_option"):
        planned_faults(tmp_path, filesystems=["sshfs:no_such_option"])


def test_a_mount_that_cannot_be_served_is_unknown_and_never_dropped(tmp_path, lacks_sshfs):
    request = Request(
        [str(tmp_path)], size="64KiB", strategies=["overwrite"], filesystems=["sshfs"], rounds=1
    )
    out = tmp_path / "r.jsonl"
    call_forked(
        lambda: execute(plan_run(replace(request, faults=["kill"], max_states=2)), out), 120
    )
    safety = load_results([out]).safety
    (cell,) = (c for c in safety.cells if "sshfs" in c.row.target and c.fault is Fault.KILL)
    assert "Install its-package" in cell.gaps[0].message
    assert "--fs sshfs" in cell.gaps[0].command
    assert (safety.level, safety.run_status) == (Level.UNSAFE, 3)
    assert safety.faults_of(cell.row)[-2:] == list(MOUNT_FAULTS)


def test_run_times_the_upload_and_does_not_trust_a_cache(tmp_path):
    late = "rclone:vfs-cache-mode=writes,vfs-write-back=500ms"
    require_service(late)
    done = durabench(
        *("run", "--size", "256KiB", "--rounds", 1, "--strategy", CAREFUL, "--out", "r.jsonl"),
        *(*each("--fs", late, "sshfs"), "--fault", "client-loss", "--max-states", 1),
        cwd=tmp_path,
        surveyed=False,
    )
    assert done.returncode == 0, done.stderr
    timings = {timing.filesystem: timing for timing in records(tmp_path / "r.jsonl", Timing)}
    cached, direct = timings.pop(late), timings.pop("sshfs")
    assert cached.at_server_s > 0.5
    assert direct.at_server_s >= direct.durable_s
    assert [timing.at_server_s for timing in timings.values()] == [None]
    assert verdict(tmp_path / "r.jsonl", CAREFUL, Fault.CLIENT_LOSS) is Verdict.ROLLED_BACK
    assert left_behind(tmp_path) == []


def test_a_killed_run_leaves_no_daemon_mount_or_loop_device(tmp_path):
    require_service("s3fs")
    command = [*UNSURVEYED, "crash", "--fs", "s3fs", "--strategy", CAREFUL, "--size", "64KiB"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment()) as run:
        deadline_s, daemons = time.monotonic() + 120, {}
        while not {"minio", "s3fs"} <= set(daemons):
            assert run.poll() is None
            assert time.monotonic() < deadline_s
            time.sleep(0.05)
            children = psutil.Process(run.pid).children()
            daemons = {p.info["name"]: p for p in psutil.process_iter(["name"]) if p in children}
        namespace = os.readlink(f"/proc/{daemons['minio'].pid}/ns/net")
        assert namespace != os.readlink("/proc/self/ns/net")
        run.send_signal(signal.SIGKILL)
    while any(map(is_alive, daemons.values())) or left_behind(tmp_path):
        assert time.monotonic() < deadline_s
        time.sleep(0.05)
