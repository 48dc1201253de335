"""Holds safetensors files and numpy arrays to the speed of ``durabench.save`` and ``load`` on tensors.

    pytest bench/test_like_save.py --benchmark-only -m targets

``DURABENCH_ROUNDS`` sets the rounds. At 1 GiB it takes 2 GiB of disk and 4 GiB of memory.
"""

import os
from functools import partial
from statistics import median

import pytest
import torch

import durabench
from bench import durable_measures as measures
from durabench.banks.bank import Bank
from durabench.banks.shapes import bank_spec
from durabench.records.sizes import GIB
from durabench.system.processes.children import call_forked
from durabench.system.scratch.folders import scratch_folder

pytestmark = pytest.mark.targets

#: The least speed that counts as the same, as a fraction of the speed with tensors.
SAME_SPEED = 0.9
#: What each contender is compared with.
YARDSTICKS = {
    "save_safetensors": "save",
    "save of arrays": "save",
    "load of arrays": "load",
}


def _samples(spec, folder, rounds):
    tensors = Bank(spec).state
    # numpy lacks some of torch's dtypes, so the arrays view the same memory as bytes.
    arrays = {name: tensor.view(-1).view(torch.uint8).numpy() for name, tensor in tensors.items()}
    saves = {
        "save": partial(durabench.save, tensors),
        "save_safetensors": partial(durabench.save_safetensors, tensors),
        "save of arrays": partial(durabench.save, arrays),
    }
    contenders = {name: partial(measures.new_file_s, save, folder) for name, save in saves.items()}
    samples = measures.interleaved(contenders, rounds)

    files = {"load": folder / "checkpoint", "load of arrays": folder / "arrays"}
    durabench.save(tensors, files["load"])
    durabench.save(arrays, files["load of arrays"])
    load = partial(durabench.load, weights_only=False)
    contenders = {
        name: partial(measures.cold_load_s, load, path, spec.size_bytes)
        for name, path in files.items()
    }
    return samples | measures.interleaved(contenders, rounds)


@pytest.mark.parametrize("shape", ["huge", "transformer", "tiny"])
def test_speed_beside_tensors(benchmark, shape, durabench_dirs, durabench_size_bytes, capsys):
    spec = bank_spec(shape, durabench_size_bytes or GIB)
    rounds = int(os.environ.get("DURABENCH_ROUNDS", "9"))
    with scratch_folder(durabench_dirs[0]) as scratch:
        measure = partial(_samples, spec, scratch / "round", rounds)
        samples = benchmark.pedantic(call_forked, (measure, 600 * (rounds + 1)))
    benchmark.extra_info.update(samples)
    # A disk's speed drifts, so each ratio is taken within one round.
    ratios = {
        name: median(
            theirs / ours for ours, theirs in zip(samples[name], samples[yardstick], strict=True)
        )
        for name, yardstick in YARDSTICKS.items()
    }
    with capsys.disabled():
        print(f"\n{shape}, {len(spec.tensors)} tensors")
        for name, ratio in ratios.items():
            rate = spec.size_bytes / median(samples[name]) / 1e9
            print(f"  {name}: {rate:.2f} GB/s, {ratio:.2f} of the speed of {YARDSTICKS[name]}")
    if missed := [name for name, ratio in ratios.items() if ratio < SAME_SPEED]:
        pytest.fail(f"Missed: {'; '.join(missed)}", pytrace=False)
