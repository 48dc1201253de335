"""Files that the first release wrote, which every later one must still open.

The archive holds a result and a recording from each engine, the result of a ``run``, and checkpoints
from the library. It was made on an ext4 without a journal, and is never made again.
"""

import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("formats-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path
