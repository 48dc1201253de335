"""A timed save and its restore, with strategies whose costs are known."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from durabench.banks.shapes import bank_spec
from durabench.records.sizes import MIB
from durabench.strategies.registry import resolve
from durabench.strategies.user import class_spec
from durabench.system.processes.children import ChildError
from durabench.timing.restore import restore
from durabench.timing.saver import started_saver

BANK = bank_spec("mixed", MIB)
PAUSE_S = 0.1


class Plain:
    def __init__(self, directory):
        self.path = directory / "model.pt"

    def save(self, state, step):
        torch.save(state, self.path)

    def load(self):
        return torch.load(self.path)


class SlowInBackground(Plain):
    io_mode = "direct"

    def save(self, state, step):
        self.phases_s = {"upload": PAUSE_S}
        time.sleep(PAUSE_S)
        return ThreadPoolExecutor(1).submit(time.sleep, PAUSE_S)


class Wasteful(Plain):
    """Uses memory and disk during a save, and gives both back before it returns."""

    def save(self, state, step):
        self.path.write_bytes(b"x" * (8 * MIB))
        torch.ones(64 * MIB, dtype=torch.uint8)
        time.sleep(3 * PAUSE_S)
        self.path.unlink()


class Hangs(Plain):
    def save(self, state, step):
        time.sleep(60)


class LoadsZeros(Plain):
    def load(self):
        return {name: torch.zeros_like(tensor) for name, tensor in super().load().items()}


class LoadsNothing(Plain):
    def load(self):
        return None


class OnlyMaps(Plain):
    def save(self, state, step):
        save_file(state, self.path)

    def load(self):
        return load_file(self.path)


def own(kind):
    return class_spec(kind.__name__, kind)


@contextmanager
def writer_of(spec, directory, bank=BANK, timeout_s=60):
    with started_saver(spec, bank, directory, timeout_s, lambda: None) as writer:
        writer.advance()
        yield writer


def saved_and_restored(spec, directory, bank=BANK):
    with writer_of(spec, directory, bank) as writer:
        writer.save()
        writer.advance()
        saved = writer.save()
    return saved, restore(spec, bank, writer.fingerprint, directory, saved.step, 60, lambda: None)


def test_a_blocking_save_is_acknowledged_when_it_returns_and_its_step_comes_back(tmp_path):
    saved, restored = saved_and_restored(resolve("rename+fsync"), tmp_path)
    assert 0 < sum(saved.phases_s.values()) <= saved.stall_s == saved.ack_s < saved.durable_s
    assert saved.peak_disk_bytes >= BANK.size_bytes
    assert saved.step == restored.loaded.step == 2
    assert restored.seconds > 0


def test_a_background_save_is_acknowledged_by_its_future_and_names_its_own_phases(tmp_path):
    with writer_of(own(SlowInBackground), tmp_path) as writer:
        saved = writer.save()
    assert PAUSE_S <= saved.stall_s < saved.ack_s <= saved.durable_s
    assert saved.ack_s >= 2 * PAUSE_S
    assert (saved.phases_s, saved.io_mode) == ({"upload": PAUSE_S}, "direct")


@pytest.mark.parametrize(("kind", "wasteful"), [(Plain, False), (Wasteful, True)])
def test_memory_and_disk_count_at_their_peak(tmp_path, kind, wasteful):
    with writer_of(own(kind), tmp_path) as writer:
        saved = writer.save()
    assert (saved.extra_memory_bytes > 48 * MIB) == wasteful
    assert (saved.peak_disk_bytes >= 8 * MIB) == wasteful


def test_a_save_that_hangs_is_given_up(tmp_path):
    with (
        writer_of(own(Hangs), tmp_path, timeout_s=2) as writer,
        pytest.raises(ChildError, match="hung"),
    ):
        writer.save()


def test_a_restore_says_when_the_wrong_thing_came_back(tmp_path):
    wrong = saved_and_restored(own(LoadsZeros), tmp_path)[1].loaded
    assert (wrong.step, "values of no step" in wrong.detail) == (None, True)
    assert saved_and_restored(own(LoadsNothing), tmp_path)[1].loaded is None


def test_a_loader_that_only_maps_its_file_is_made_to_read_it(tmp_path):
    bank = bank_spec("mixed", 64 * MIB)
    restored = saved_and_restored(own(OnlyMaps), tmp_path, bank)[1]
    assert restored.loaded.step == 2
    assert restored.memory_bytes > 0.9 * bank.size_bytes
