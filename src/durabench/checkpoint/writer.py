"""``durabench.save``, which writes a checkpoint and returns once it is durable."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.files import PathOrFile, StrPath, absolute, given_file, is_path
from durabench.checkpoint.format import archive, live_records, pickle_record
from durabench.checkpoint.format.archive import ZipRecord
from durabench.checkpoint.format.pickle_record import PickleToWrite
from durabench.checkpoint.format.pickling import capture
from durabench.checkpoint.format.tensor_pickles import PROTOCOL
from durabench.checkpoint.io import outputs
from durabench.checkpoint.io.outputs import USUAL_PLACING, Output
from durabench.checkpoint.io.replace import Placing
from durabench.checkpoint.io.stream import ChunkStream, streaming
from durabench.checkpoint.runtime.collector import collector_paused
from durabench.checkpoint.runtime.gil_pacing import GilPacer
from durabench.phases import FORMER_NAMES, Phase, timed

_VERSION = b"3\n"
#: There is no .format_version. It would tell torch that the records have its own order and padding.
_USUAL_RECORDS: Mapping[str, bytes] = {"byteorder": sys.byteorder.encode(), "version": _VERSION}


class _PhaseTimes(dict[str, float]):
    """Seconds by phase. Programs written for the first release may still use its names as keys."""

    def __missing__(self, name: str) -> float:
        if name in FORMER_NAMES and FORMER_NAMES[name] in self:
            return self[FORMER_NAMES[name]]
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(FORMER_NAMES.get(name, name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(FORMER_NAMES.get(name, name), default)


@dataclass(frozen=True)
class Receipt:
    """What a finished save reports about itself."""

    #: ``direct``, or ``buffered`` if any of it went through the page cache.
    io_mode: str
    #: Seconds by the value of a ``Phase``.
    phases_s: dict[str, float]


_last_receipt: Receipt | None = None


def last_receipt() -> Receipt | None:
    """Return the receipt of the save that finished last in this process.

    ``save`` returns nothing, as ``torch.save`` does, so this is how the benchmark learns its phases.
    """
    return _last_receipt


def save(
    obj: object,
    f: PathOrFile | None = None,
    pickle_module: Any = pickle,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    path: PathOrFile | None = None,
) -> None:
    """Save what ``torch.save`` would, and return once it is on stable storage.

    The arguments are those of ``torch.save``, and ``path`` is another name for ``f``.
    ``torch.load`` can read the file. At a path, a crash or an error leaves the old file or the new
    one, whole. A file object is written in place, so they can leave part of a checkpoint in it. It
    is flushed, and so is the file behind it if there is one.
    """
    file = given_file(f, path)
    if not hasattr(pickle_module, "Pickler"):
        raise TypeError(f"pickle_module must be a module like pickle, not {pickle_module!r}.")
    if not _use_new_zipfile_serialization:
        _save_in_old_format(obj, file, pickle_module, pickle_protocol)
        return
    output = outputs.at_path(file) if is_path(file) else outputs.in_object(file)
    small_records = {"version": _VERSION} if _disable_byteorder_record else _USUAL_RECORDS
    _save_zip(obj, output, small_records, pickle_module, pickle_protocol)


def save_with_records(
    obj: object,
    path: StrPath,
    extra_records: Mapping[str, bytes],
    placing: Placing = USUAL_PLACING,
) -> None:
    """Work like ``save``, and add these small records to the file. ``torch.load`` ignores them."""
    _save_zip(obj, outputs.at_path(path, placing), {**_USUAL_RECORDS, **extra_records})


def _save_zip(
    obj: object,
    output: Output,
    small_records: Mapping[str, bytes],
    pickle_module: Any = pickle,
    protocol: int | None = None,
) -> None:
    phases_s: dict[str, float] = {}
    with timed(phases_s, Phase.SERIALIZE), collector_paused():
        captured, contents = capture(obj, pickle_module, protocol)
        records = archive.place_storages(captured.sizes_bytes)
        code = captured.pickle()
        pickled = PickleToWrite(code.measure(len(contents.arrays)), code.finish, contents.arrays)
    put_storages = partial(
        live_records.put_records, records, contents.storages, captured.on_host(), code.advance
    )
    write_archive(output, pickled, records, put_storages, phases_s, small_records=small_records)


def _save_in_old_format(
    obj: object, file: PathOrFile, pickle_module: Any, protocol: int | None
) -> None:
    """Let torch write its format from before 1.6, and make that durable."""
    protocol = PROTOCOL if protocol is None else protocol
    # This refuses an object that would not load back, which torch would save.
    capture(obj, pickle_module, protocol)[0].pickle().finish()
    opening = partial(USUAL_PLACING, absolute(file)) if is_path(file) else outputs.in_object(file)
    with opening({}) as opened:
        torch.save(obj, opened, pickle_module, protocol, _use_new_zipfile_serialization=False)  # type: ignore[arg-type]


def write_archive(
    output: Output,
    pickled: PickleToWrite,
    storage_records: Sequence[ZipRecord],
    put_storages: Callable[[ChunkStream], list[int]],
    phases_s: dict[str, float],
    pacer: GilPacer | None = None,
    small_records: Mapping[str, bytes] = _USUAL_RECORDS,
) -> Receipt:
    """Write a checkpoint file durably. Both the blocking and the background save end here.

    ``put_storages`` puts the ``storage_records`` into the stream, with their headers and trailers,
    and returns their CRCs. A background save has a ``pacer``, which makes long Python loops give
    way to training.
    """
    sizes_bytes = {pickle_record.NAME: pickled.size_bytes}
    if pickled.arrays:
        sizes_bytes[pickle_record.INDEX_NAME] = pickled.index_bytes
    sizes_bytes |= {name: len(data) for name, data in small_records.items()}
    named_sizes = ((archive.FOLDER + name.encode(), size) for name, size in sizes_bytes.items())
    of_pickle, *last_records = archive.place(named_sizes, archive.end_of(storage_records))
    records = [*storage_records, of_pickle, *last_records]

    def put_all(stream: ChunkStream) -> None:
        crcs = put_storages(stream)
        stream.put(archive.header(of_pickle))
        crcs.append(pickled.put_paced(stream, pacer) if pacer else pickled.put(stream))
        stream.put(archive.trailer(of_pickle, crcs[-1]))
        index = [pickled.index(crcs[-1])] if pickled.arrays else []
        for record, data in zip(last_records, [*index, *small_records.values()], strict=True):
            crcs.append(crc32(data))
            for part in (archive.header(record), data, archive.trailer(record, crcs[-1])):
                stream.put(part)
        stream.put(archive.directory(records, pacer.paced(crcs) if pacer else crcs))

    return write_stream(output, archive.file_bytes(records), put_all, phases_s)


def write_stream(
    output: Output,
    size_bytes: int,
    put_all: Callable[[ChunkStream], None],
    phases_s: dict[str, float],
) -> Receipt:
    """Write a file of any format, whose ``size_bytes`` are put into a stream by ``put_all``."""
    with (
        output(phases_s) as file,
        timed(phases_s, Phase.WRITE),
        streaming(file, size_bytes) as stream,
    ):
        put_all(stream)
    global _last_receipt
    receipt = _last_receipt = Receipt(
        "direct" if file.direct else "buffered", _PhaseTimes(phases_s)
    )
    return receipt
