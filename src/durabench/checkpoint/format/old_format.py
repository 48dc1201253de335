"""Loads files from before torch 1.6, which hold five pickles and then the storages, with no checksum."""

import pickle
import pickletools
from collections import deque
from typing import Any, BinaryIO

import torch

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.format.unpickling import MapLocation

MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)
_PICKLES = 5


def load(path: str, file: BinaryIO, map_location: MapLocation, weights_only: bool) -> Any:
    file.seek(0)
    try:
        return torch.load(file, map_location, weights_only=weights_only, mmap=False)
    except Exception as error:
        # An incomplete pickle can raise any error, even the one with which ``weights_only`` refuses
        # a file. So look at the pickles to tell damage from a refusal.
        if str(error).startswith("unexpected EOF") or not _has_whole_pickles(file):
            raise DamagedCheckpointError(f"{path} is damaged: it is cut short.") from error
        raise


def _has_whole_pickles(file: BinaryIO) -> bool:
    file.seek(0)
    try:
        for _ in range(_PICKLES):
            deque(pickletools.genops(file), maxlen=0)
    except ValueError:
        return False
    return True
