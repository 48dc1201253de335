"""Tells whether a framework's file or folder is whole, without running any of its code.

A folder that an integration wrote has a *manifest*, which lists its files. Frameworks go on without
a word if some are missing, such as the optimizer's. A folder from before the integration has no
manifest, and is held to the files that its framework always writes.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from durabench.checkpoint.errors import DamagedCheckpointError, NotACheckpointError
from durabench.checkpoint.format import kinds, zip_metadata
from durabench.checkpoint.format.archive import LOCAL_SIGNATURE
from durabench.checkpoint.format.extraction import Extractor
from durabench.checkpoint.io import new_files, trees

MANIFEST = ".durabench-files.json"
_VERSION = 1
#: The files that frameworks write with ``torch.save``. A user's own .bin or .pkl may hold anything.
_TORCH_FILES = (
    *("*.ckpt", "*.pt", "*.pth", "optimizer*.bin", "pytorch_model*.bin", "scheduler*.bin"),
    *("training_args.bin", "custom_checkpoint_*.pkl", "random_states_*.pkl"),
)


def write_manifest(folder: Path, names: Iterable[str]) -> None:
    manifest = {"version": _VERSION, "files": sorted(names)}
    new_files.write(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def listed_files(folder: Path) -> list[str] | None:
    """Return the relative paths in the folder's manifest, or ``None`` if it has none."""
    if not trees.mode_of(folder / MANIFEST):
        return None
    manifest = read_json(folder / MANIFEST)
    if manifest.get("version") != _VERSION:
        raise ValueError(f"A newer durabench wrote {folder}. Upgrade to resume from it.")
    return list(manifest["files"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise DamagedCheckpointError(f"{path} is damaged: it is not whole JSON.") from None


def check_folder(folder: Path, always_written: Sequence[str]) -> None:
    """Raise ``DamagedCheckpointError`` if a file is missing or damaged.

    With no manifest, each of the patterns in ``always_written`` must match a file.
    """
    present, listed = trees.files_under(folder), listed_files(folder)
    if listed is None:
        missing = [pattern for pattern in always_written if not matching(present, pattern)]
    else:
        missing = sorted(set(listed).difference(present))
    if missing:
        raise DamagedCheckpointError(f"{folder} is incomplete: it lacks {', '.join(missing)}.")
    for name in listed or present:
        check_by_name(folder / name, checksums=True)


def check_by_name(path: Path, *, checksums: bool) -> None:
    """Check a file of tensors. Any other file passes."""
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            kinds.identify(str(path), file)
    elif any(map(path.match, _TORCH_FILES)):
        check_torch_file(path, checksums=checksums)


def check_torch_file(path: Path, *, checksums: bool = True) -> None:
    """Check a file from ``torch.save``. Without ``checksums``, read only its directory.

    Other programs use the same suffixes, so a file that is plainly something else passes.
    """
    with path.open("rb") as file, suppress(NotACheckpointError):
        start = file.read(len(LOCAL_SIGNATURE))
        # A power cut leaves an unflushed file empty, or full of zeros.
        if not any(start):
            raise DamagedCheckpointError(f"{path} is damaged: its start is missing.")
        if LOCAL_SIGNATURE.startswith(start):
            extractor = Extractor(str(path), file)
            zip_metadata.check_readable(extractor, file)
            if checksums:
                extractor.verify()
