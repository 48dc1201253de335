"""The writers that ``durabench.save`` is compared with, each in a process of its own.

A writer can then be stopped at a time limit, and its imports and threads slow no other contender.
"""

import time
import warnings
from contextlib import contextmanager
from functools import partial

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from bench.load_contenders import LOADERS
from durabench.system.linux.cache import flush_tree
from durabench.system.processes.children import forked

_START_LIMIT_S = 120


def _dcp_save(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=True), no_dist=True)


#: These are always installed.
LIBRARIES = {"torch.save": torch.save, "safetensors": safetensors.torch.save_file, "dcp": _dcp_save}
#: These come from the ``rivals`` extra. None of them compresses.
RIVALS = {name: LOADERS[name].save for name in ("tensorizer", "torchsnapshot", "orbax-checkpoint")}
WRITERS = LIBRARIES | RIVALS


class OtherWriter:
    """One writer's process. Its methods raise ``ChildError`` if it fails or runs out of time."""

    def __init__(self, child):
        self._child = child

    def start(self, folder):
        """Import the library and save one small tensor. Return why it is missing, or ``None``."""
        self._child.channel.send(folder)
        return self._child.receive(_START_LIMIT_S)

    def durable_s(self, folder, limit_s):
        """Return the time that it takes to save the state in an empty folder, and to flush that."""
        self._child.channel.send(folder)
        return self._child.receive(limit_s)

    def stop(self):
        self._child.kill()


@contextmanager
def other_writer(name, state):
    with forked(partial(_serve, name, state)) as child:
        yield OtherWriter(child)


def _serve(name, state, channel):
    folder = channel.receive()
    why_missing = LOADERS[name].why_missing() if name in RIVALS else None
    if not why_missing:
        # What a library does only once, such as its late imports, is not timed.
        _durable_s(WRITERS[name], {"small": torch.ones(4)}, folder)
    channel.send(why_missing)
    while True:
        channel.send(_durable_s(WRITERS[name], state, channel.receive()))


def _durable_s(save, state, folder):
    start_s = time.perf_counter()
    save(state, str(folder.absolute() / "checkpoint"))
    flush_tree(folder)
    elapsed_s = time.perf_counter() - start_s
    # A writer that compressed, or returned before it had written, would look faster than it is.
    written_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    size_bytes = sum(tensor.nbytes for tensor in state.values())
    assert written_bytes >= size_bytes, f"It wrote {written_bytes} of {size_bytes} bytes."
    return elapsed_s
