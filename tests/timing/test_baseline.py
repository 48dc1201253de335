import zlib

import pytest

from durabench.records.sizes import MIB
from durabench.system.linux.cache import cached_pages
from durabench.system.processes.children import call_forked
from durabench.timing.baseline import raw_write


@pytest.mark.parametrize("direct", [False, True])
def test_it_writes_whole_blocks_that_hardly_compress_in_the_mode_asked_for(tmp_path, direct):
    path = tmp_path / "raw"
    raw = call_forked(lambda: raw_write(path, 5 * MIB + 1, 0, direct), 60)
    if direct and raw is None:
        pytest.skip("This filesystem has no direct I/O.")
    assert min(raw.write_s, raw.flush_s) > 0
    with path.open("rb") as file:
        assert direct or cached_pages(file.fileno()) > 0
        data = file.read()
    assert len(data) == 5 * MIB + 4096
    assert len(zlib.compress(data, 1)) > 0.8 * len(data)


def test_it_never_writes_over_a_file(tmp_path):
    (tmp_path / "raw").write_text("the user's")
    with pytest.raises(FileExistsError):
        raw_write(tmp_path / "raw", 4096, 0, direct=False)
    assert (tmp_path / "raw").read_text() == "the user's"
