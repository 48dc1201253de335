"""Loads the kinds of file that have no checksums: torch's formats before 1.6, and safetensors."""

from typing import Any, BinaryIO

import torch

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.format import kinds, weights_only_rules
from durabench.checkpoint.format.kinds import FileKind
from durabench.checkpoint.format.unpickling import LoadOptions, MapLocation

_PICKLES = 5


def load(kind: FileKind, path: str, file: BinaryIO, options: LoadOptions) -> Any:
    if kind is FileKind.SAFETENSORS:
        return _load_safetensors(path, options.map_location)
    if kind is FileKind.TAR and options.weights_only:
        raise ValueError(
            f"{path} is in torch's first format, a tar archive, which can run any code. "
            f"{weights_only_rules.way_out()}"
        )
    file.seek(0)
    try:
        return torch.load(
            file,
            options.map_location,
            options.pickle_module,
            weights_only=options.weights_only,
            mmap=False,
            **options.unpickler_arguments,
        )
    except (OSError, MemoryError):
        raise
    except Exception as error:
        # An incomplete pickle can raise any error, even the one with which ``weights_only`` refuses
        # a file. So look at the pickles to tell damage from a refusal.
        torn = kind is FileKind.PICKLES and kinds.end_of_pickles(file, _PICKLES) is None
        if torn or str(error).startswith("unexpected EOF"):
            raise DamagedCheckpointError(f"{path} is damaged: it is cut short.") from error
        raise


def _load_safetensors(path: str, map_location: MapLocation) -> Any:
    """Load the file under the same conditions as ``torch.load`` does."""
    # Most jobs never load such a file, so they need not pay for the import.
    from safetensors.torch import load_file

    if not path.endswith(".safetensors"):
        raise kinds.not_a_checkpoint(
            path, "a safetensors file. End its name in .safetensors, or use safetensors to read it"
        )
    if isinstance(map_location, dict) or callable(map_location):
        raise ValueError(
            f"{path} is a safetensors file, which records no devices to map from. "
            "Give one device as the map_location."
        )
    return load_file(path, device="cpu" if map_location is None else str(map_location))
