import pytest

import durabench
from durabench.checkpoint.writer import last_receipt
from durabench.strategies.durable import spec
from tests.checkpoint.states import described, noise


@pytest.mark.parametrize(("background", "name"), [(False, "durable"), (True, "durable+async")])
def test_resumes_from_the_last_step_and_says_how_it_wrote(tmp_path, background, name):
    assert spec(background).name == name
    strategy = spec(background).build(tmp_path, {})
    assert strategy.load() is None
    for step in range(2):
        future = strategy.save({"weight": noise(999, step)}, step)
        assert (future is not None) is background
        if future:
            future.result(60)
    assert {
        "serialize",
        "write",
        "file_flush",
        "rename",
        "directory_flush",
    } <= strategy.phases_s.keys()
    io_mode = strategy.io_mode
    durabench.save(None, tmp_path / "probe")
    assert io_mode == last_receipt().io_mode
    resumed = spec(background).build(tmp_path, {}).load()
    assert described(resumed) == described({"weight": noise(999, 1)})


def test_a_background_failure_is_no_acknowledgement(tmp_path):
    (tmp_path / "checkpoint.pt").mkdir()
    with pytest.raises(IsADirectoryError):
        spec(True).build(tmp_path, {}).save({}, 0).result(60)
