import json
import os
import threading
from argparse import Namespace
from pickle import UnpicklingError

import pytest
import torch

from durabench import DamagedCheckpointError, Saver
from durabench.checkpoint.writer import save_with_records
from tests.checkpoint.damage import DAMAGE, flip

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*without checksums")
damages = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def state(step):
    return {"step": step, "weight": torch.full((9999,), float(step))}


def save(directory, steps, max_to_keep=5):
    with Saver(directory, max_to_keep) as saver:
        for step in steps:
            saver.save(state(step), step)


def restored(directory):
    found = Saver(directory).restore()
    assert torch.equal(found["weight"], state(found["step"])["weight"])
    return found["step"]


def names(*steps):
    return [f"iteration_{step}.pth" for step in steps]


def assert_holds(directory, *steps, others=()):
    index = json.loads((directory / "checkpoint.json").read_text())
    assert index == {"all": names(*steps), "latest": names(*steps)[-1]}
    assert set(os.listdir(directory)) == {"checkpoint.json", *names(*steps), *others}


def test_keeps_the_newest_five_in_files_that_torch_reads(tmp_path):
    saver = Saver(tmp_path / "new/folder")
    for step in range(4, 12):
        saver.save(state(step), global_step=step)
    assert_holds(tmp_path / "new/folder", 7, 8, 9, 10, 11)
    assert saver.restore()["step"] == 11
    assert torch.load(tmp_path / "new/folder/iteration_7.pth")["step"] == 7


def test_a_new_saver_carries_on_under_its_own_limit(tmp_path):
    save(tmp_path, range(5))
    save(tmp_path, [5], max_to_keep=2)
    assert_holds(tmp_path, 4, 5)
    save(tmp_path, [6], max_to_keep=1)
    assert_holds(tmp_path, 6)


def test_the_newest_is_the_last_saved_whatever_its_number(tmp_path):
    save(tmp_path, [10, 20, 30, 20, 20, 15], max_to_keep=3)
    assert_holds(tmp_path, 30, 20, 15)
    assert restored(tmp_path) == 15


@pytest.mark.parametrize("zipped", [True, False])
def test_carries_on_from_the_originals_index_which_may_name_a_step_twice(tmp_path, zipped):
    for step, name in zip((1, 2), names(1, 2), strict=True):
        torch.save(state(step), tmp_path / name, _use_new_zipfile_serialization=zipped)
    index = {"all": names(0, 1, 2, 2), "latest": "iteration_2.pth"}
    (tmp_path / "checkpoint.json").write_text(json.dumps(index))
    assert restored(tmp_path) == 2
    DAMAGE["torn"](tmp_path / "iteration_2.pth")
    with pytest.warns(UserWarning, match=r"iteration_2\.pth"):
        assert restored(tmp_path) == 1
    save(tmp_path, [3], max_to_keep=2)
    assert_holds(tmp_path, 1, 3)


def test_finds_the_file_that_the_original_wrote_before_it_died(tmp_path):
    (tmp_path / "checkpoint.json").write_text(json.dumps({"all": names(1), "latest": names(1)[0]}))
    torch.save(state(2), tmp_path / "iteration_2.pth")
    with pytest.warns(UserWarning, match=r"iteration_1\.pth cannot be read"):
        assert restored(tmp_path) == 2


def test_none_only_where_there_never_was_a_checkpoint(tmp_path):
    assert Saver(tmp_path / "absent").restore() is None
    assert os.listdir(tmp_path) == []
    (tmp_path / "checkpoint.json").write_text('{"all": [], "latest": null}')
    assert Saver(tmp_path).restore() is None
    (tmp_path / "checkpoint.json").write_text("")
    with pytest.raises(DamagedCheckpointError, match=r"checkpoint\.json"):
        Saver(tmp_path).restore()


@damages
def test_falls_back_with_a_warning_until_nothing_is_left(tmp_path, damage):
    save(tmp_path, [1, 2])
    damage(tmp_path / "iteration_2.pth")
    with pytest.warns(UserWarning, match=r"iteration_2\.pth.*Resuming from .*iteration_1\.pth"):
        assert restored(tmp_path) == 1
    damage(tmp_path / "iteration_1.pth")
    with pytest.raises(DamagedCheckpointError, match=r"iteration_2\.pth.*iteration_1\.pth"):
        restored(tmp_path)


@pytest.mark.parametrize("damage", ["torn", "emptied", "zeroed", "deleted"])
def test_a_ruined_index_is_named_and_rebuilt(tmp_path, damage):
    save(tmp_path, [9, 10])
    DAMAGE[damage](tmp_path / "checkpoint.json")
    with pytest.warns(UserWarning, match=r"checkpoint\.json"):
        assert restored(tmp_path) == 10
    with pytest.warns(UserWarning, match=r"checkpoint\.json.*rebuilt"):
        save(tmp_path, [11], max_to_keep=2)
    assert_holds(tmp_path, 10, 11)


@pytest.mark.parametrize("damage", ["torn", "deleted"])
def test_without_its_index_the_last_saved_is_still_the_newest(tmp_path, damage):
    save(tmp_path, [4000, 5000])
    save(tmp_path, [1, 2])
    DAMAGE[damage](tmp_path / "checkpoint.json")
    # A copy of the directory would have times like these, which say nothing about the saves.
    for time_s, name in enumerate(names(2, 1, 4000, 5000)):
        os.utime(tmp_path / name, (time_s, time_s))
    with pytest.warns(UserWarning, match=r"Resuming from .*iteration_2\.pth"):
        assert restored(tmp_path) == 2
    with pytest.warns(UserWarning, match="rebuilt"):
        save(tmp_path, [3], max_to_keep=4)
    assert_holds(tmp_path, 5000, 1, 2, 3)


def test_the_order_of_saves_survives_a_clock_that_was_set_back(tmp_path):
    in_the_future = {".saver_serial": b"%d" % (9 * 10**18)}
    save(tmp_path, [5000])
    save_with_records(state(5000), tmp_path / "iteration_5000.pth", in_the_future)
    save(tmp_path, [2])
    (tmp_path / "checkpoint.json").unlink()
    with pytest.warns(UserWarning, match="missing"):
        assert restored(tmp_path) == 2


def test_without_an_index_the_files_of_other_programs_go_by_step_and_come_first(tmp_path):
    for step in (1000, 900):
        torch.save(state(step), tmp_path / f"iteration_{step}.pth")
    with pytest.warns(UserWarning, match="missing"):
        assert restored(tmp_path) == 1000
    with pytest.warns(UserWarning, match="missing"):
        save(tmp_path, [2])
    (tmp_path / "checkpoint.json").unlink()
    with pytest.warns(UserWarning, match="missing"):
        assert restored(tmp_path) == 2


def test_without_an_index_a_later_higher_step_with_no_serial_is_the_newest(tmp_path):
    save(tmp_path, [100])
    os.utime(tmp_path / "iteration_100.pth", (1, 1))
    for step in (200, 300):
        torch.save(state(step), tmp_path / f"iteration_{step}.pth")
    (tmp_path / "checkpoint.json").unlink()
    with pytest.warns(UserWarning, match="missing"):
        assert restored(tmp_path) == 300


def test_no_flipped_bit_in_the_index_goes_back_silently(tmp_path, recwarn):
    save(tmp_path, [2, 3])
    index, steps = tmp_path / "checkpoint.json", set()
    for offset in range(index.stat().st_size):
        flip(index, offset)
        recwarn.clear()
        steps.add(step := restored(tmp_path))
        assert step == 3 or "checkpoint.json" in str(recwarn.pop().message)
        flip(index, offset)
    assert steps == {2, 3}


def test_files_that_it_did_not_list_are_not_its_to_delete(tmp_path):
    save(tmp_path, [8, 9], max_to_keep=2)
    set_aside = names(1, 2)
    for name in set_aside:
        (tmp_path / name).write_bytes((tmp_path / "iteration_8.pth").read_bytes())
    save(tmp_path, [10], max_to_keep=2)
    (tmp_path / "checkpoint.json").unlink()
    with pytest.warns(UserWarning, match="missing"):
        save(tmp_path, [11, 12], max_to_keep=2)
    assert_holds(tmp_path, 11, 12, others=set_aside)


def test_an_index_cannot_have_another_file_deleted(tmp_path):
    (tmp_path / "precious").touch()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoint.json").write_text(
        '{"all": ["../precious"], "latest": "../precious"}'
    )
    with pytest.warns(UserWarning, match="not a checkpoint's name"):
        save(tmp_path / "run", [1], max_to_keep=1)
    assert (tmp_path / "precious").exists()


def test_a_failed_save_loses_nothing_and_the_next_one_tidies(tmp_path):
    save(tmp_path, [1], max_to_keep=1)
    with Saver(tmp_path, 1) as saver:
        with pytest.raises(TypeError, match="pickle"):
            saver.save({"lock": threading.Lock()}, 2)
        assert restored(tmp_path) == 1
        saver.save(state(3), 3)
    assert_holds(tmp_path, 3)


def test_a_refusal_to_unpickle_is_no_reason_to_fall_back(tmp_path):
    save(tmp_path, [1])
    with Saver(tmp_path) as saver:
        saver.save(Namespace(rate=0.1), 2)
        with pytest.raises(UnpicklingError):
            saver.restore()
        assert saver.restore(weights_only=False) == Namespace(rate=0.1)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="at least 1"):
        Saver(tmp_path, 0)
    with pytest.raises(TypeError, match="integer"):
        Saver(tmp_path).save({}, 1.5)
    assert os.listdir(tmp_path) == []


def test_a_reader_keeps_up_with_a_writer_that_rotates(tmp_path):
    save(tmp_path, [0], max_to_keep=1)
    writer = threading.Thread(target=save, args=(tmp_path, range(1, 20), 1))
    writer.start()
    seen = []
    while writer.is_alive():
        seen.append(restored(tmp_path))
    assert seen == sorted(seen)
    assert restored(tmp_path) == 19


def test_falls_back_wherever_a_file_in_the_old_format_was_cut(tmp_path):
    save(tmp_path, [1, 2])
    torch.save(state(2), tmp_path / "iteration_2.pth", _use_new_zipfile_serialization=False)
    assert restored(tmp_path) == 2
    for size_bytes in range(600, 0, -7):
        os.truncate(tmp_path / "iteration_2.pth", size_bytes)
        with pytest.warns(UserWarning, match="iteration_2.pth"):
            assert restored(tmp_path) == 1
