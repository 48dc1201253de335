import tempfile
from pathlib import Path

import pytest

from durabench.system.linux.mounts import try_to_keep_mounts_private
from durabench.system.scratch.folders import remove_tree


@pytest.fixture(autouse=True, scope="session")
def _mounts_of_its_own():
    """Hide each worker's mounts from the other.

    A search copies the mounts that it can see into a new namespace. The copy would keep another
    test's filesystem in use after that test had unmounted it.
    """
    try_to_keep_mounts_private()


@pytest.fixture
def open_path():
    """Like ``tmp_path``, but any user can reach it and write in it."""
    path = Path(tempfile.mkdtemp(prefix="durabench-test-")).resolve()
    path.chmod(0o777)
    yield path
    remove_tree(path)
