"""Maps a checkpoint into memory, for ``load(..., mmap=True)``."""

import mmap
import os
from importlib import import_module
from importlib.util import find_spec
from typing import BinaryIO, cast

from torch import UntypedStorage
from torch.serialization import get_default_mmap_options

from durabench.checkpoint.format.extraction import Extractor

_SETTINGS = "torch.utils.serialization"


def is_default() -> bool:
    """Return whether torch is set to map files. Its oldest releases have no such setting."""
    return bool(find_spec(_SETTINGS) and import_module(f"{_SETTINGS}.config").load.mmap)


def is_possible(extractor: Extractor) -> bool:
    return not any(name.startswith("data/") for name in extractor.compressed)


def whole_file(path: str, file: BinaryIO) -> UntypedStorage:
    """Return a storage of all the file's bytes, which is private or shared as torch is set."""
    # A save may have replaced the path by now, and it is the open file whose checksums are read.
    opened = f"/proc/self/fd/{file.fileno()}"
    shared = get_default_mmap_options() == mmap.MAP_SHARED
    size_bytes = os.fstat(file.fileno()).st_size
    name = opened if os.path.exists(opened) else path
    return cast(UntypedStorage, UntypedStorage.from_file(name, shared, size_bytes))
