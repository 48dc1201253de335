import multiprocessing
from contextlib import suppress

import pytest
import torch

import durabench


def failed_save(folder):
    (folder / "file").touch()
    return durabench.BackgroundSaver().save({}, folder / "file" / "lost.pt")


def failed_callback(folder):
    loader = durabench.FileModelLoader(torch.nn.Identity(), folder)
    loader.start()
    return loader.save(lambda storage: 1 / 0)


@pytest.mark.parametrize("heard", [False, True])
@pytest.mark.parametrize("work", [failed_save, failed_callback])
def test_a_worker_that_never_heard_of_a_failure_exits_with_1(tmp_path, work, heard):
    def worker():
        future = work(tmp_path)
        if heard:
            with suppress(OSError, ZeroDivisionError):
                future.result()

    process = multiprocessing.get_context("fork").Process(target=worker)
    process.start()
    process.join(60)
    assert process.exitcode == (0 if heard else 1)
