"""``durabench.load``, which reads a checkpoint and verifies its checksums."""

import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch

from durabench.checkpoint.files import PathOrFile, StrPath, errors_naming, given_file, is_path
from durabench.checkpoint.format import (
    kinds,
    mapping,
    other_formats,
    unpickling,
    weights_only_rules,
    zip_metadata,
)
from durabench.checkpoint.format.archive_load import ArchiveLoad
from durabench.checkpoint.format.extraction import Extractor
from durabench.checkpoint.format.kinds import FileKind
from durabench.checkpoint.format.load_into import LoadTargets
from durabench.checkpoint.format.unpickling import LoadOptions, MapLocation
from durabench.checkpoint.io import file_objects, locks
from durabench.checkpoint.runtime.collector import collector_paused


def load(
    f: PathOrFile | None = None,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    into: object = None,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    path: PathOrFile | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Load a file from ``save`` or ``torch.save``, or raise ``DamagedCheckpointError``.

    The arguments are those of ``torch.load``, and ``path`` is another name for ``f``. ``into`` is a
    nest of dicts, lists and tuples. Each tensor in it is filled from the tensor saved at the same
    position, and replaces that tensor in the result. If the file then proves to be damaged, those
    tensors may be partly filled.
    """
    source = given_file(f, path)
    weights_only = weights_only_rules.resolve_with_module(weights_only, pickle_module)
    options = LoadOptions(map_location, weights_only, pickle_module, pickle_load_args)
    unpickling.check_arguments(options)
    if is_path(source):
        name = os.fsdecode(source)
        with open(name, "rb") as file, collector_paused(), _explained(name, weights_only):
            locks.note_load(name)
            return _load_kind(kinds.identify(name, file), name, file, options, into, mmap)
    if mmap:
        raise ValueError("mmap=True needs a path. Give one in the place of the file object.")
    name = file_objects.name_of(source)
    with file_objects.reading(source) as file, collector_paused(), _explained(name, weights_only):
        kind = kinds.identify(name, file)
        if kind is FileKind.SAFETENSORS:
            raise kinds.not_a_checkpoint(name, "a safetensors file. Load it by its path")
        return _load_kind(kind, name, file, options, into, mmap=False)


def _load_kind(
    kind: FileKind, path: str, file: BinaryIO, options: LoadOptions, into: object, mmap: bool | None
) -> Any:
    if kind is not FileKind.ZIP:
        if mmap and kind is not FileKind.SAFETENSORS:
            raise _cannot_map(path, "is in a format from before torch 1.6")
        loaded = other_formats.load(kind, path, file, options)
        _warn_unchecked(path)
        return _filled(into, loaded)
    extractor = Extractor(path, file)
    zip_metadata.check_readable(extractor, file)
    if not extractor.has_crcs:
        _warn_unchecked(path)
    if zip_metadata.is_torchscript(extractor):
        return _filled(into, _load_torchscript(extractor, file, options))
    if mmap is None:
        mmap = mapping.is_default() and mapping.is_possible(extractor)
    elif mmap and not mapping.is_possible(extractor):
        raise _cannot_map(path, "has been compressed")
    try:
        mapped = mapping.whole_file(path, file) if mmap else None
        return ArchiveLoad(extractor, options, mapped).run(into)
    except unpickling.OverrunError:
        raise extractor.damage("a tensor was saved without all of its memory") from None


def _cannot_map(path: str, reason: str) -> RuntimeError:
    return RuntimeError(f"{path} {reason}, so it cannot be mapped. Leave out mmap=True.")


def verify(path: StrPath) -> None:
    """Raise ``DamagedCheckpointError`` if the file is damaged. None of its code is run."""
    path = os.fsdecode(path)
    with open(path, "rb") as file, errors_naming(path):
        kind = kinds.identify(path, file)
        if kind is FileKind.ZIP:
            extractor = Extractor(path, file)
            zip_metadata.check_readable(extractor, file)
            extractor.verify()
        else:
            # These kinds have no checksums, so only a load can tell.
            other_formats.load(kind, path, file, LoadOptions("cpu", weights_only=True))


def read_record(path: StrPath, name: str) -> bytes | None:
    """Return one record of a checkpoint, verified, or ``None`` if it was saved without that record."""
    path = os.fsdecode(path)
    with open(path, "rb") as file, errors_naming(path):
        if kinds.identify(path, file) is not FileKind.ZIP:
            return None
        extractor = Extractor(path, file)
        return extractor.read(name) if name in extractor.entries else None


@contextmanager
def _explained(path: str, weights_only: bool) -> Iterator[None]:
    """Make each error of a load name the file, since torch's and pickle's own errors do not."""
    try:
        with errors_naming(path):
            yield
    except Exception as error:
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise pickle.UnpicklingError(
                f"{path} holds more than weights_only allows. {weights_only_rules.way_out()} "
                f"Torch's reason: {error}"
            ) from None
        if path not in str(error):
            error.add_note(f"This happened while loading {path}.")
        raise


def _load_torchscript(extractor: Extractor, file: BinaryIO, options: LoadOptions) -> Any:
    extractor.verify()
    if options.weights_only:
        raise ValueError(
            f"{extractor.path} is a TorchScript program, which can run any code. "
            f"{weights_only_rules.way_out()} Or use torch.jit.load."
        )
    file.seek(0)
    return torch.jit.load(file, options.map_location)  # type: ignore[no-untyped-call]


def _filled(into: object, loaded: Any) -> Any:
    return loaded if into is None else LoadTargets(into, loaded, {}).fill(loaded)


def _warn_unchecked(path: str) -> None:
    warnings.warn(f"{path} was saved without checksums, so damage would go unseen.", stacklevel=4)
