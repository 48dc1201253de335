"""Holds ``save`` and ``BackgroundSaver`` to their targets, and prints every other writer's speed.

    pytest bench/test_durable.py --benchmark-only -m targets

``DURABENCH_CHECKPOINT`` names a real checkpoint to add to the shapes, and ``DURABENCH_ROUNDS`` sets the
rounds. At 2 GiB it takes 2 GiB of disk and 9 GiB of memory. A missed target fails its bank's test.
The ``rivals`` extra adds three writers, which are shown as not measured without it.
"""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import durabench
from bench import durable_measures as measures
from bench import durable_table as table
from durabench.banks.bank import Bank
from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.shapes import bank_spec
from durabench.records.sizes import GIB, MIB, format_size
from durabench.report.wording import counted
from durabench.system.processes.children import call_forked
from durabench.system.scratch.folders import scratch_folder

pytestmark = pytest.mark.targets

#: A stall is short and varies by a third between rounds, so the background measures get more of them.
_BACKGROUND_REPEATS = 3


@pytest.fixture(scope="module")
def tables(request):
    """Each bank's speeds, and each bank's rows. They are printed after the last bank."""
    speeds, rows = {}, {}
    yield speeds, rows
    if rows:
        plugins = request.config.pluginmanager
        with plugins.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\n\n{table.writers_markdown(speeds)}\n\n{table.markdown(rows)}\n")


def _spec(shape, size_bytes):
    if shape != "checkpoint":
        return bank_spec(shape, size_bytes)
    if not os.environ.get("DURABENCH_CHECKPOINT"):
        pytest.skip("Set DURABENCH_CHECKPOINT to a real checkpoint, such as GPT-2's.")
    return checkpoint_spec(Path(os.environ["DURABENCH_CHECKPOINT"]))


def _measure(spec, folder, rounds):
    """Measure in a new process, or one bank would reuse the heap that the bank before it had grown."""

    def samples():
        state = Bank(spec).state
        extra = {"extra bytes": [measures.extra_memory_bytes(state, folder)]}
        times = measures.save_times(state, folder, rounds)
        return times, extra | measures.background_samples(
            state, folder, _BACKGROUND_REPEATS * rounds
        )

    return call_forked(samples, 600 * (rounds + 1))


@pytest.mark.parametrize("shape", ["huge", "transformer", "tiny", "giant", "checkpoint"])
def test_targets(benchmark, shape, durabench_dirs, durabench_size_bytes, tables):
    if not shutil.which("fio"):
        pytest.skip("The yardstick is fio. Install it from the system's packages.")
    spec = _spec(shape, durabench_size_bytes or 2 * GIB)
    rounds = int(os.environ.get("DURABENCH_ROUNDS", "5"))
    # pytest-benchmark times one function at a time, so it sees the whole comparison as one round.
    with scratch_folder(durabench_dirs[0]) as scratch:
        times, samples = benchmark.pedantic(_measure, (spec, scratch / "round", rounds))
    benchmark.extra_info.update(times.samples_s | samples)
    benchmark.extra_info.update(
        retired_s=times.retired_s, stopped_s=times.stopped_s, not_measured=times.not_measured
    )
    rows = table.rows(times, samples, spec.size_bytes, tiny=shape == "tiny")
    count = counted(len(spec.tensors), "tensor")
    bank = f"{spec.shape}, {format_size(spec.size_bytes)}, {count}"
    speeds_by_bank, rows_by_bank = tables
    speeds_by_bank[bank], rows_by_bank[bank] = table.speeds(times, spec.size_bytes), rows
    if missed := [row.measure for row in rows if not row.met]:
        pytest.fail(f"Missed: {'; '.join(missed)}", pytrace=False)


def _assert_holds(loaded, state):
    assert loaded.keys() == state.keys()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())


def _save_in_background(state, path):
    with durabench.BackgroundSaver() as saver:
        saver.save(state, path)


def test_a_tensor_past_4_gib(benchmark, durabench_dirs):
    """This is too large for the test suite: it needs 4 GiB of disk and 13 GiB of memory."""
    state = {
        "before": torch.arange(5),
        "large": torch.arange(2**29 + 999),
        "after": torch.arange(7),
    }
    with scratch_folder(durabench_dirs[0]) as scratch:
        path = scratch / "round" / "checkpoint"
        extra_bytes = benchmark.pedantic(measures.extra_memory_bytes, (state, path.parent))
        benchmark.extra_info["extra bytes"] = extra_bytes
        assert extra_bytes <= 256 * MIB
        _assert_holds(durabench.load(path), state)
        with zipfile.ZipFile(path) as file:
            assert file.getinfo("archive/data/1").file_size > 4 * GIB
            assert file.testzip() is None
        for mmap in (False, True):
            _assert_holds(torch.load(path, weights_only=True, mmap=mmap), state)
        for save in (_save_in_background, torch.save):
            path.unlink()
            save(state, path)
            _assert_holds(durabench.load(path), state)
        with path.open("r+b") as file:
            file.seek(4 * GIB + 4096)
            file.write(b"damage")
        with pytest.raises(durabench.DamagedCheckpointError, match="tensor large"):
            durabench.load(path)
