import tempfile
from pathlib import Path

import pytest

from durabench.system.scratch.folders import remove_tree


@pytest.fixture
def open_path():
    """Like ``tmp_path``, but any user can reach it and write in it."""
    path = Path(tempfile.mkdtemp(prefix="durabench-test-")).resolve()
    path.chmod(0o777)
    yield path
    remove_tree(path)
