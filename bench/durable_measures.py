"""The measurements behind the library's speed targets.

Each runs the things that it compares, called contenders, one after another in every round.
"""

import json
import mmap
import os
import shutil
import subprocess
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import durabench
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.processes.children import call_forked

LIBRARIES = ("torch.save", "safetensors", "dcp")

_FIO_BLOCK_BYTES = 4 << 20
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_IDLE_PACE_S = 0.25
_LIMIT_S = 600


def interleaved(contenders, rounds, retired=lambda first_round: ()):
    """Return each contender's samples. The order of the contenders rotates every round.

    A first round warms up and does not count. ``retired`` is given its results, and names
    contenders to leave out.
    """
    first_round = {name: contender() for name, contender in contenders.items()}
    samples = {name: [] for name in contenders if name not in retired(first_round)}
    names = list(samples)
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            samples[name].append(contenders[name]())
    return samples


def _far_from_best(first_round):
    """Name the libraries that are far slower than the best.

    Only the best library is compared with, and with tiny tensors the slowest would take minutes.
    """
    best_s = min(first_round[name] for name in LIBRARIES)
    return [name for name in LIBRARIES if first_round[name] > 4 * best_s]


def seconds(action):
    start_s = time.perf_counter()
    result = action()
    elapsed_s = time.perf_counter() - start_s
    # Free the result only now, so that freeing a loaded state is not timed.
    del result
    return elapsed_s


def warm_free_memory(size_bytes):
    """Touch and free as much memory as a contender is about to need.

    A virtual machine may hand idle memory back to its host, and is then slow to touch it again.
    That would slow whichever contender came after a pause, and above all those that use the page
    cache.
    """
    with mmap.mmap(-1, size_bytes + (128 << 20), flags=mmap.MAP_PRIVATE) as pages:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(pages, dtype=torch.uint8)[:: mmap.PAGESIZE].fill_(1)


def _size_bytes(state):
    return sum(tensor.nbytes for tensor in state.values())


def _empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    # Otherwise the next contender's flush would pay for the deletion.
    flush_tree(folder)


def _fio_s(folder, size_bytes, environment):
    """Return fio's time to write so many bytes, by its own clock.

    That leaves out fio's start and its allocation of the file.
    """
    _empty(folder)
    blocks = max(1, round(size_bytes / _FIO_BLOCK_BYTES))
    options = f"--bs={_FIO_BLOCK_BYTES} --size={blocks * _FIO_BLOCK_BYTES} --output-format=json"
    command = f"fio --name=fio --rw=write --direct=1 --ioengine=libaio --iodepth=8 --end_fsync=1 {options}"
    output = subprocess.check_output(
        command.split(), cwd=folder, env=os.environ | environment, timeout=_LIMIT_S
    )
    return size_bytes / json.loads(output[output.index(b"{") :])["jobs"][0]["write"]["bw_bytes"]


def _dcp_save(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=True), no_dist=True)


def new_file_s(save, folder):
    """Return the time that ``save`` takes to make a file in an empty folder."""
    _empty(folder)
    return seconds(lambda: save(folder / "checkpoint"))


def cold_load_s(load, path, size_bytes):
    folder = path.parent
    assert evict_tree(folder), f"The files in {folder} stay cached, so no load there is cold."
    # Warm enough for the tensors, and for torch.load's copy of them in the page cache.
    warm_free_memory(2 * size_bytes)
    return seconds(lambda: load(path))


def save_seconds(state, folder, rounds):
    """Return each contender's times until a new file is durable."""
    size_bytes, path = _size_bytes(state), folder / "checkpoint"

    def buffered(save):
        _empty(folder)
        warm_free_memory(size_bytes)
        return seconds(lambda: (save(state, path), flush_tree(folder)))

    contenders = {
        "durabench.save": lambda: new_file_s(partial(durabench.save, state), folder),
        "fio": lambda: _fio_s(folder, size_bytes, {}),
        "fio on huge pages": lambda: _fio_s(folder, size_bytes, _HUGE_PAGES),
        "torch.save": lambda: buffered(torch.save),
        "safetensors": lambda: buffered(safetensors.torch.save_file),
        "dcp": lambda: buffered(_dcp_save),
    }
    return interleaved(contenders, rounds, _far_from_best)


def load_seconds(state, folder, rounds):
    """Return the times of cold loads. Each loader reads a file that its own writer made."""
    _empty(folder)
    durabench.save(state, folder / "ours.pt")
    torch.save(state, folder / "torch.pt")
    flush_tree(folder)

    def cold(load, name):
        return cold_load_s(load, folder / name, _size_bytes(state))

    contenders = {
        "durabench.load": lambda: cold(durabench.load, "ours.pt"),
        "torch.load": lambda: cold(torch.load, "torch.pt"),
    }
    return interleaved(contenders, rounds)


def _python_step():
    """Do a step of pure Python, which never releases the GIL by itself."""
    return sum(number * number for number in range(2000))


def _torch_step():
    """Do a step of small torch operations, each of which releases the GIL and needs it back."""
    inputs, weights = torch.ones(32, 64), torch.ones(64, 64, requires_grad=True)
    (inputs @ weights).relu().sum().backward()


def _steps_per_s(step, finished):
    start_s, steps = time.perf_counter(), 0
    while not (steps and finished()):
        step()
        steps += 1
    return steps / (time.perf_counter() - start_s)


def _idle_steps_per_s(step):
    end_s = time.perf_counter() + _IDLE_PACE_S
    return _steps_per_s(step, lambda: time.perf_counter() > end_s)


def background_samples(state, folder, rounds):
    """Return samples of a background save's stall, of a plain copy, and of each loop's pace.

    A loop's pace is its speed during a save, divided by its speed with no save running.
    """
    twins = [torch.empty_like(tensor) for tensor in state.values()]
    path, threads = folder / "checkpoint", torch.get_num_threads()

    def copy():
        for twin, tensor in zip(twins, state.values(), strict=True):
            twin.copy_(tensor)

    def stall():
        _empty(folder)
        stall_s = seconds(lambda: saver.save(state, path))
        saver.wait(_LIMIT_S)
        return stall_s

    def pace(step):
        _empty(folder)
        # Run the loop on one thread, as it is when the arithmetic is on a GPU.
        torch.set_num_threads(1)
        try:
            before = _idle_steps_per_s(step)
            during = _steps_per_s(step, saver.save(state, path).done)
            # Measure the idle speed before and after, since a shared machine's speed keeps changing.
            return 2 * during / (before + _idle_steps_per_s(step))
        finally:
            torch.set_num_threads(threads)
            saver.wait(_LIMIT_S)

    contenders = {
        "stall": stall,
        "copy": lambda: seconds(copy),
        "python pace": lambda: pace(_python_step),
        "torch pace": lambda: pace(_torch_step),
    }
    with durabench.BackgroundSaver() as saver:
        return interleaved(contenders, rounds)


def _status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def extra_memory_bytes(state, folder):
    """Return the rise in peak resident memory during a first save, in a child that has no buffers yet."""

    def first_save():
        before_bytes = _status_bytes("VmRSS")
        save(state, folder / "checkpoint")
        return _status_bytes("VmHWM") - before_bytes

    save = durabench.save
    _empty(folder)
    return call_forked(first_save, _LIMIT_S)
