"""The measurements behind the library's speed targets.

Each runs the things that it compares, called contenders, one after another in every round.
"""

import json
import mmap
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import durabench
from bench.other_writers import LIBRARIES, RIVALS, WRITERS, other_writer
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.processes.children import ChildError, call_forked

OURS = "durabench.save"

_FIO_BLOCK_BYTES = 4 << 20
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_IDLE_PACE_S = 0.25
_LIMIT_S = 600
#: A writer that takes this many times as long as the best runs only in the first round.
_FAR_SLOWER = 1.5
#: This is usually the best library, so one unlucky round must not retire it.
_ALWAYS_RUN = "safetensors"
#: In the first round, a writer is stopped after so many seconds plus so many times fio's time.
_FIRST_LIMIT_S, _FIRST_LIMIT_FIOS = 5, 10


class SaveTimes(NamedTuple):
    """What became of each contender, by name."""

    #: The times of those that ran in every round, in the order of the rounds.
    samples_s: dict
    #: The first round's time of each far slower writer, and our own in that round.
    retired_s: dict
    #: The time limit of each writer that had not finished by then.
    stopped_s: dict
    #: The reason for each rival that could not run.
    not_measured: dict


def interleaved(contenders, rounds, retired=lambda first_round: ()):
    """Return each contender's samples. The order of the contenders rotates every round.

    A first round warms up and does not count. ``retired`` is given its results, and names
    contenders to leave out.
    """
    first_round = {name: contender() for name, contender in contenders.items()}
    left_out = retired(first_round)
    samples = {name: [] for name in contenders if name not in left_out}
    names = list(samples)
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            samples[name].append(contenders[name]())
    return samples


def _far_from_best(first_s):
    """Name the writers that are far slower than the best, since only the best are compared with.

    The libraries have a target of their own, so no rival retires one.
    """

    def behind(names, others):
        times_s = [first_s[name] for name in others if name in first_s]
        limit_s = _FAR_SLOWER * min(times_s)
        return {name for name in names if first_s.get(name, 0) > limit_s}

    return behind(LIBRARIES.keys() - {_ALWAYS_RUN}, LIBRARIES) | behind(RIVALS, WRITERS)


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


def save_times(state, folder, rounds):
    """Return each contender's times until a new file is durable."""
    size_bytes = _size_bytes(state)
    first_limit_s = _FIRST_LIMIT_S + _FIRST_LIMIT_FIOS * _fio_s(folder, size_bytes, {})
    retired_s, stopped_s, not_measured, started = {}, {}, {}, set()

    def durable_s(name, limit_s):
        _empty(folder)
        warm_free_memory(size_bytes)
        return writers[name].durable_s(folder, limit_s)

    def other_s(name):
        """Return the writer's time, or ``None`` if its first round gives none."""
        if name in started:
            return durable_s(name, _LIMIT_S)
        limit_s = _LIMIT_S if name == _ALWAYS_RUN else first_limit_s
        try:
            _empty(folder)
            if why_missing := writers[name].start(folder):
                not_measured[name] = why_missing
                return None
            started.add(name)
            return durable_s(name, limit_s)
        except ChildError as error:
            writers[name].stop()
            if error.symptoms.hung and name in started and name != _ALWAYS_RUN:
                stopped_s[name] = limit_s
            elif name in RIVALS:
                not_measured[name] = f"it {error}"
            else:
                raise
            return None

    def retired(first_s):
        timed_s = {name: each_s for name, each_s in first_s.items() if each_s is not None}
        retired_s.update({name: (timed_s[name], timed_s[OURS]) for name in _far_from_best(timed_s)})
        left_out = {*retired_s, *stopped_s, *not_measured}
        for name in left_out:
            writers[name].stop()
        return left_out

    contenders = {
        OURS: lambda: new_file_s(partial(durabench.save, state), folder),
        "fio": lambda: _fio_s(folder, size_bytes, {}),
        "fio on huge pages": lambda: _fio_s(folder, size_bytes, _HUGE_PAGES),
        **{name: partial(other_s, name) for name in WRITERS},
    }
    with ExitStack() as stack:
        # A fork makes the next write to every page slow, so all come before the first round.
        writers = {name: stack.enter_context(other_writer(name, state)) for name in WRITERS}
        samples_s = interleaved(contenders, rounds, retired)
    return SaveTimes(samples_s, retired_s, stopped_s, not_measured)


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
