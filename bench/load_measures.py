"""Times cold loads of one bank by every loader, beside fio and the making of bare tensors.

Every load runs in a new process, as a job's first load does. A process that had loaded before would
find its heap already grown and touched.
"""

import ctypes
import gc
import json
import mmap
import os
import subprocess
import time
import zlib
from functools import partial
from typing import NamedTuple

import torch

from bench.durable_measures import interleaved, seconds, warm_free_memory
from bench.load_contenders import LOADERS, NAMED, OURS
from durabench.banks.bank import Bank
from durabench.checkpoint.io.memory import ADDRESSES
from durabench.system.linux.cache import LIBC, evict_tree, flush_tree
from durabench.system.processes.children import ChildError, call_forked

#: The environment of each run of fio.
FIO = {"fio": {}, "fio on huge pages": {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}}
FLOOR = "making the tensors alone"

#: A rival that takes this many times as long as the best rival runs only in the first round.
_FAR_SLOWER = 2.5
_LIMIT_S = 600


class LoadTimes(NamedTuple):
    """What became of each contender, by name."""

    #: The times of those that ran in every round, in the order of the rounds.
    samples_s: dict
    #: The first round's time of each far slower rival, and our own in that round.
    retired_s: dict
    #: The reason for each rival that has no time.
    not_measured: dict


def load_times(spec, folder, rounds):
    """Measure in a new process, so that the caller does not import the rivals."""
    return LoadTimes(*call_forked(partial(_measure, spec, folder, rounds), _LIMIT_S * (rounds + 2)))


def _measure(spec, folder, rounds):
    missing = {name: why for name, loader in LOADERS.items() if (why := loader.why_missing())}
    # No loader should pay for collections that walk what the others have imported.
    gc.freeze()
    expected = call_forked(lambda: _digest(Bank(spec).state), _LIMIT_S)
    contenders, retired_s = {}, {}
    for name, loader in LOADERS.items():
        if name not in missing:
            try:
                contenders[name] = _LoadTimer(loader, spec, folder, expected)
            except ChildError as error:
                if name in (OURS, *NAMED):
                    raise
                missing[name] = f"it failed: {str(error).splitlines()[-1]}"
    rivals = contenders.keys() - {OURS}
    for name, environment in FIO.items():
        contenders[name] = partial(_fio_s, contenders[OURS].path, spec.size_bytes, environment)
    contenders[FLOOR] = partial(call_forked, partial(_floor_s, spec), _LIMIT_S)

    def retired(first_s):
        limit_s = _FAR_SLOWER * min(first_s[name] for name in rivals)
        slow = [name for name in rivals.difference(NAMED) if first_s[name] > limit_s]
        retired_s.update({name: (first_s[name], first_s[OURS]) for name in slow})
        return slow

    return interleaved(contenders, rounds, retired), retired_s, missing


class _LoadTimer:
    """Writes one loader's file, and times a cold load at each call. The first load is also checked."""

    def __init__(self, loader, spec, folder, expected):
        self._loader, self._spec, self._expected = loader, spec, expected
        own_folder = folder / loader.save.__name__.lstrip("_")
        self.path, self._small_path = own_folder / "bank", own_folder / "small"
        if not own_folder.exists():
            own_folder.mkdir(parents=True)
            call_forked(self._write, _LIMIT_S)
            flush_tree(own_folder)
        # A library that cannot work here fails now, and not in the middle of the rounds.
        call_forked(lambda: len(loader.load(str(self._small_path))), _LIMIT_S)

    def __call__(self):
        elapsed_s = call_forked(self._load_s, _LIMIT_S)
        self._expected = None
        return elapsed_s

    def _write(self):
        self._loader.save({"small": torch.ones(4)}, str(self._small_path))
        self._loader.save(Bank(self._spec).state, str(self.path))

    def _load_s(self):
        # What a library does only once, such as its late imports, is not timed.
        self._loader.load(str(self._small_path))
        _make_cold(self.path, self._spec.size_bytes)
        start_s = time.perf_counter()
        state = self._loader.load(str(self.path))
        elapsed_s = time.perf_counter() - start_s
        if self._expected:
            assert all(map(_is_in_memory, state.values())), (
                f"{self._loader.module} left bytes unread."
            )
            assert _digest(state) == self._expected, f"{self._loader.module} loaded other tensors."
        return elapsed_s


def _make_cold(path, size_bytes):
    assert evict_tree(path.parent), (
        f"The files in {path.parent} stay cached, so no load there is cold."
    )
    # Warm enough for the tensors, and for a copy of them in the page cache.
    warm_free_memory(2 * size_bytes)


def _is_in_memory(tensor):
    start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
    size_bytes = tensor.data_ptr() + tensor.nbytes - start
    pages = ctypes.create_string_buffer(-(-size_bytes // mmap.PAGESIZE))
    return LIBC.mincore(start, size_bytes, pages) == 0 and all(page & 1 for page in pages.raw)


def _digest(state):
    def describe(tensor):
        dense = tensor.contiguous()
        crc = zlib.crc32(ADDRESSES[dense.data_ptr() : dense.data_ptr() + dense.nbytes])
        return str(tensor.dtype), tuple(tensor.shape), crc

    return {name: describe(tensor) for name, tensor in state.items()}


def _fio_s(path, size_bytes, environment):
    """Return the time that the bank's bytes take at the rate at which fio reads our file.

    That is by fio's own clock, which leaves out its start. It keeps none of what it reads.
    """
    call_forked(partial(_make_cold, path, size_bytes), _LIMIT_S)
    options = "--readonly --rw=read --direct=1 --ioengine=libaio --iodepth=8 --bs=4M"
    command = f"fio --name=fio --filename={path.name} {options} --output-format=json"
    output = subprocess.check_output(
        command.split(), cwd=path.parent, env=os.environ | environment, timeout=_LIMIT_S
    )
    return size_bytes / json.loads(output[output.index(b"{") :])["jobs"][0]["read"]["bw_bytes"]


def _floor_s(spec):
    """Return the time to make the bank's tensors, each with a storage of its own that is not filled."""
    torch.empty(1)
    warm_free_memory(spec.size_bytes)
    gc.disable()
    return seconds(
        lambda: {each.name: torch.empty(each.shape, dtype=each.dtype) for each in spec.tensors}
    )
