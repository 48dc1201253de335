"""Targets with chosen features, each in an image file that the test makes with mkfs itself."""

import subprocess
from contextlib import contextmanager

from durabench.records.sizes import GIB
from durabench.system.linux import loops, mounts
from tests.engines.block.subjects import require


def run(command, *arguments):
    words = [*command.split(), *map(str, arguments)]
    return subprocess.run(words, check=True, capture_output=True, text=True, timeout=60).stdout


@contextmanager
def sparse_device(image):
    with image.open("xb") as file:
        file.truncate(GIB)
    with loops.attached(image) as loop:
        yield loop.path
    image.unlink()


@contextmanager
def made_target(folder, name, mkfs="", options="", tune="", mount_as=None):
    """Yield the root of a new filesystem. ``mkfs`` and ``tune`` are arguments of mkfs and tune2fs."""
    require(name)
    point = folder / "target"
    point.mkdir()
    with sparse_device(folder / "target.image") as device:
        run(f"mkfs.{name} -q {mkfs}", device)
        if tune:
            run(f"tune2fs {tune}", device)
        with mounts.mounted(mount_as or name, str(device), options.split(), point):
            yield point
    point.rmdir()
