import os
import re
import subprocess
import sys
import time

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
    assert os.listdir(tmp_path) == []


def test_it_tells_targets_apart(tmp_path):
    with limited_filesystem(tmp_path) as bucket, small_tmpfs(tmp_path / "memory") as memory:
        _, on_bucket, on_memory = doctor(tmp_path, bucket, memory).stdout.split("\nTarget ")
    assert re.search(r"refused calls +rename \(.+\), link \(", on_bucket)
    assert "rename" not in on_memory
    assert "is in memory" in on_memory
    assert re.search(r"cold reads +no", on_memory)


def test_a_bad_directory_is_one_message(tmp_path):
    result = doctor(tmp_path, ".", "missing")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"durabench: 'missing' does not exist\. .+\n", result.stderr)
