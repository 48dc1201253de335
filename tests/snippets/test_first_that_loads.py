"""A fallback passes over damage, and never over a checkpoint that the storage failed to deliver."""

import os
import zipfile

import pytest
import torch

from durabench.snippets.first_that_loads import first_that_loads


@pytest.fixture
def paths(tmp_path):
    for step in (1, 2):
        torch.save({"step": step, "weights": torch.ones(4000)}, tmp_path / f"{step}.pt")
    return [tmp_path / "2.pt", tmp_path / "1.pt"]


@pytest.mark.parametrize("size_bytes", [0, 10, 5000, 16000])
def test_a_cut_file_is_passed_over(paths, size_bytes):
    os.truncate(paths[0], size_bytes)
    assert first_that_loads(paths, torch.load)["step"] == 1


@pytest.mark.parametrize("read", [torch.load, lambda path: zipfile.ZipFile(path).namelist()])
def test_a_failed_read_is_raised_even_if_the_reader_calls_it_damage(paths, read):
    paths[0].unlink()
    # Reading the start of a process's memory gives EIO.
    paths[0].symlink_to("/proc/self/mem")
    with pytest.raises(OSError, match="Input/output error"):
        first_that_loads(paths, read)
