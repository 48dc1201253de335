"""Holds a verified cold ``load`` to its targets, against fio and other loaders, and prints the tables.

    pytest bench/test_loads.py --benchmark-only -m targets

``DURABENCH_CHECKPOINT`` names a real checkpoint to add to the shapes, and ``DURABENCH_ROUNDS`` sets the
rounds. ``--durabench-size`` sets the size of the transformer, which is 1 GiB without it. Six formats are
on the disk at once, so that takes 6 GiB. The tiny bank is always 8,192 tensors of 64 KiB. A missed
target fails its bank's test.
"""

import os
import shutil
from pathlib import Path

import pytest

from bench import load_table
from bench.durable_table import markdown
from bench.load_measures import load_times
from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.shapes import bank_spec
from durabench.records.sizes import GIB, MIB, format_size
from durabench.report.wording import counted
from durabench.system.scratch.folders import scratch_folder

pytestmark = pytest.mark.targets


@pytest.fixture(scope="module")
def results(request):
    """Each bank's times, and each bank's rows. They are printed after the last bank."""
    times_by_bank, rows_by_bank = {}, {}
    yield times_by_bank, rows_by_bank
    if rows_by_bank:
        capture = request.config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled():
            print(
                "\n",
                load_table.contenders_markdown(times_by_bank),
                markdown(rows_by_bank),
                sep="\n\n",
            )


@pytest.fixture(params=["transformer", "tiny", "checkpoint"])
def spec(request, durabench_size_bytes):
    if request.param == "transformer":
        return bank_spec("transformer", durabench_size_bytes or GIB)
    if request.param == "tiny":
        return bank_spec("tiny", 512 * MIB)
    if not (path := os.environ.get("DURABENCH_CHECKPOINT")):
        pytest.skip("Set DURABENCH_CHECKPOINT to a real checkpoint, such as GPT-2's.")
    return checkpoint_spec(Path(path))


def test_cold_load(benchmark, spec, durabench_dirs, results):
    if not shutil.which("fio"):
        pytest.skip("The yardstick is fio. Install it from the system's packages.")
    rounds = int(os.environ.get("DURABENCH_ROUNDS", "7"))
    with scratch_folder(durabench_dirs[0]) as scratch:
        times = benchmark.pedantic(load_times, (spec, scratch.absolute(), rounds))
    benchmark.extra_info.update(times._asdict())
    bank = f"{spec.shape}, {format_size(spec.size_bytes)}, {counted(len(spec.tensors), 'tensor')}"
    times_by_bank, rows_by_bank = results
    times_by_bank[bank] = times
    rows = rows_by_bank[bank] = load_table.rows(times, spec.size_bytes)
    missed = [row.measure for row in rows if not row.met]
    if missed:
        pytest.fail(f"Missed: {'; '.join(missed)}", pytrace=False)
