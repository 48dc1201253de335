import os
import re
import subprocess
import sys
import time

import psutil
import pytest

from durabench.commands.doctor import examine
from durabench.records.errors import BadInputError
from durabench.storage.mounts.table import SERVICES
from durabench.system.processes.children import forked
from durabench.system.scratch.folders import scratch_folder
from tests.support.limited_fuse import limited_filesystem
from tests.support.small_mounts import small_tmpfs


def doctor(cwd, *directories, **environment):
    return subprocess.run(
        [sys.executable, "-m", "durabench", "doctor", *directories],
        cwd=cwd,
        env=os.environ | {"TMPDIR": str(cwd)} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_it_clears_a_killed_run_and_says_how_to_get_a_missing_engine(tmp_path):
    def hold(channel):
        with scratch_folder(tmp_path) as work:
            channel.send(work)
            time.sleep(60)

    with forked(hold) as child:
        work = child.receive(30)
    result = doctor(tmp_path, PATH="")
    assert result.returncode == 0, result.stderr
    assert f"Removed {work.parent}" in result.stdout
    assert f"Target {tmp_path}" in result.stdout
    assert re.search(r"live +ready", result.stdout)
    assert re.search(r"model +ready", result.stdout)
    assert re.search(r"block xfs +unavailable: .+\n +\S", result.stdout)
    engines, mounts = result.stdout.split("\nEngines\n")[1].split("\nNetwork mounts\n")
    assert not re.search(r"^  mount ", engines, re.MULTILINE)
    assert re.findall(r"^  (\S+) +(?:ready|unavailable): ", mounts, re.MULTILINE) == list(SERVICES)
    assert os.listdir(tmp_path) == []


def test_it_tells_targets_apart(tmp_path):
    limits = ("rename", "link", "modes")
    with limited_filesystem(tmp_path, limits) as bucket, small_tmpfs(tmp_path / "memory") as memory:
        _, on_bucket, on_memory = doctor(tmp_path, bucket, memory).stdout.split("\nTarget ")
    assert re.search(r"refused calls +rename \(.+\), link \(", on_bucket)
    assert re.search(r"refused calls +none", on_memory)
    assert re.search(r"rename folder +refused \(", on_bucket)
    assert re.search(r"rename folder +works", on_memory)
    assert re.search(r"chmod +succeeds, but changes nothing", on_bucket)
    assert re.search(r"chmod +works", on_memory)
    assert f"durabench crash {bucket} --other-client DIR2" in on_bucket
    assert "--other-client DIR2" not in on_memory
    assert "is in memory" in on_memory
    assert re.search(r"cold reads +no", on_memory)


@pytest.mark.long
@pytest.mark.parametrize("stops_after", [None, "rename over"])
def test_it_gives_up_on_a_mount_that_has_hung(tmp_path, stops_after):
    with limited_filesystem(tmp_path, ()) as mount:
        (daemon,) = (p for p in psutil.Process().children() if str(mount) in p.cmdline())
        lines = examine([mount], wait_s=8)
        if stops_after:
            next(line for line in lines if stops_after in line)
        daemon.suspend()
        try:
            if stops_after:
                assert next(line for line in lines if "unknown " in line).endswith("not tried.")
            else:
                with pytest.raises(BadInputError, match="the first probe"):
                    next(lines)
        finally:
            daemon.resume()
            lines.close()


def test_a_bad_directory_is_one_message(tmp_path):
    result = doctor(tmp_path, ".", "missing")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"durabench: 'missing' does not exist\. .+\n", result.stderr)
