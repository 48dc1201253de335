"""Small tmpfs mounts, for directories that are really full or read-only, and a user who is not root."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from durabench.system.processes.children import call_forked

_NOBODY = 65534


@contextmanager
def small_tmpfs(point, options="size=1m"):
    """Skips the test where nothing can be mounted."""
    point.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", point]
    if subprocess.run(command, capture_output=True, timeout=30).returncode:
        pytest.skip("Mounting takes root.")
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], capture_output=True, timeout=30)


def call_unprivileged(function):
    """In a child that permissions bind. It may be unable to import anything new."""

    def dropped():
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
        return function()

    return call_forked(dropped, 60)
