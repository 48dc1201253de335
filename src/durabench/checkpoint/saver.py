"""``Saver``: numbered checkpoints in one directory, of which the newest few are kept.

The file ``checkpoint.json``, called the index, lists the checkpoints that are kept. A save makes
the new file durable, then the new index, and only then deletes old files.

The index also gives the order of the saves, which the steps do not once a job has gone back or
started afresh. In case the index is lost, each checkpoint holds a serial that rises with every save.

On a mount with no rename, ``io/in_place.py`` writes both files, and hides those that are unfinished.
"""

import errno
import json
import operator
import os
import re
import time
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from durabench.checkpoint import fallback, reader, writer
from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.files import StrPath, errors_naming
from durabench.checkpoint.format.unpickling import MapLocation
from durabench.checkpoint.io import in_place, new_files
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.io.locks import WriterLock
from durabench.checkpoint.io.owner_file import second_writer
from durabench.checkpoint.io.replace import replacing
from durabench.checkpoint.rotation import Rotation

_INDEX = "checkpoint.json"
_NAME = re.compile(r"iteration_(-?[0-9]+)\.pth")
#: A tag is a hidden file beside a checkpoint. It says that the saver may delete that checkpoint
#: whenever the index does not list it. A file without a tag may be the user's, and is never deleted.
_TAG = re.compile(rf"\.({_NAME.pattern})\.loose")
_SERIAL_RECORD = ".saver_serial"
_READ_ATTEMPTS = 20
#: The errors that say nothing about a file, and may be gone at the next try.
_PASSING_ERRORS = {errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class _Found(NamedTuple):
    """A checkpoint in the directory, with all that can place it in the order of the saves."""

    serial: int
    step: int
    time_ns: int
    name: str


class Saver:
    """Writes ``iteration_<step>.pth``, and lists the last ``max_to_keep`` in ``checkpoint.json``.

    The first ``save`` makes this the directory's only writer, until ``close``. Any number of
    processes may restore.
    """

    def __init__(self, savedir: StrPath, max_to_keep: int = 5) -> None:
        if operator.index(max_to_keep) < 1:
            raise ValueError(f"max_to_keep must be at least 1, not {max_to_keep}.")
        self._directory = Path(savedir).absolute()
        self._max_to_keep = max_to_keep
        self._lock = WriterLock(self._directory, needs_rename=False)
        self._rotation = Rotation(self._directory)
        self._serial = 0
        #: Every name that the index can hold unless another writer has changed it. It is ``None``
        #: until the index has been read under the current lock.
        self._known: set[str] | None = None
        #: Whether the last save under the current lock finished, and so left no file half written.
        self._finished = False

    def save(self, save_dict: object, global_step: int) -> None:
        """Return once the file and the index are on stable storage."""
        name = f"iteration_{operator.index(global_step):d}.pth"
        with self._lock.writing(lambda: self._listed()[0]) as fresh:
            if fresh:
                self._known, self._finished = None, False
            if not self._finished:
                in_place.settle(self._directory, _CHECKS, self._lock.confirm)
            self._finished = False
            listed = self._names_to_carry_on()
            older = self._candidates(listed, name)
            self._serial = self._next_serial(listed)
            # If this save fails, the index still lists all of these, even files deleted by hand.
            self._known = {*listed, *older, name}
            files = {old: [self._directory / old] for old in reversed(older)}
            unwanted = self._rotation.to_delete(files, self._max_to_keep - 1, self._verify)
            kept = [*(old for old in older if old not in unwanted), name]
            if older:
                self._clear_unfinished({*listed, *older, name})
            # Tag the new file and those to be dropped first. Then, wherever a crash comes, a later
            # save knows that it may delete them.
            new = [] if os.path.lexists(self._directory / name) else [name]
            for loose in (*new, *reversed(unwanted)):
                self._tag(loose)
            serial = {_SERIAL_RECORD: b"%020d" % self._serial}
            writer.save_with_records(save_dict, self._directory / name, serial, self._placing)
            with self._placing(self._directory / _INDEX, {}) as index:
                index.write(json.dumps({"all": kept, "latest": name}).encode())
            # Until now, the index on the disk could still have listed the old files.
            self._delete_loose(kept)
            self._rotation.saved(name, [self._directory / name])
            self._finished = True

    def restore(self, map_location: MapLocation = None, *, weights_only: bool | None = None) -> Any:
        """Return the newest state that verifies, or ``None`` if the directory never held one.

        It warns about each checkpoint that it had to skip, and raises ``DamagedCheckpointError`` if
        it had to skip them all.
        """

        read = partial(reader.load, map_location=map_location, weights_only=weights_only)

        def load(path: Path) -> Any:
            with self._rotation.loading(path.name, [path]):
                return in_place.read_either(path, read)

        for _ in range(_READ_ATTEMPTS):
            listed, trouble = self._listed(restoring=True)
            self._lock.note_resume(listed)
            troubles = [trouble] if trouble else []
            found = fallback.first_whole(self._paths(listed), load, troubles)
            # If the index has changed, a writer deleted those files meanwhile, so try again.
            if not troubles or self._listed(restoring=True) == (listed, trouble):
                break
        if not found:
            on_disk = self._on_disk(restoring=True)
            unlisted = self._paths([name for name in on_disk if name not in listed])
            if unlisted and not troubles:
                troubles.append(f"{self._directory / _INDEX} lists no checkpoint.")
            found = fallback.first_whole(unlisted, load, troubles)
        if found:
            fallback.warn_of_fallback(troubles, found[0])
            return found[1]
        if troubles:
            raise fallback.none_whole(self._directory, troubles)
        return None

    def close(self) -> None:
        """Release the directory, so that another process can save here."""
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _placing(self, path: Path, phases_s: dict[str, float]) -> AbstractContextManager[BinaryIO]:
        rewriting = partial(in_place.rewriting, confirm=self._lock.confirm)
        return replacing(path, phases_s, without_rename=rewriting, confirm=self._lock.confirm)

    def _tag(self, name: str) -> None:
        tag = self._directory / f".{name}.loose"
        if not self._lock.on_network_mount:
            tag.touch()
        elif not tag.exists():
            new_files.write(tag)

    def _paths(self, names: list[str]) -> list[Path]:
        return [self._directory / name for name in reversed(names)]

    def _verify(self, name: str) -> None:
        reader.verify(self._directory / name)

    def _candidates(self, listed: list[str], name: str) -> list[str]:
        """Return the checkpoints that could be kept beside the new one, oldest first."""
        older = [old for old in listed if old != name and (self._directory / old).exists()]
        if self._rotation.suspects().isdisjoint(older):
            return older
        # A crash can leave a whole checkpoint that the index does not list. It is about to be
        # deleted, but it is worth more than a damaged one.
        loose = {tag[1] for tag in self._tags()} - {*listed, name}
        return [*(old for old in self._on_disk() if old in loose), *older] if loose else older

    def _next_serial(self, listed: list[str]) -> int:
        """Return the time in nanoseconds, or more if the clock is behind the last save's."""
        last = self._serial
        if self._known is None and listed:
            last = max(last, self._serial_of(listed[-1]))
        return max(time.time_ns(), last + 1)

    def _serial_of(self, name: str, restoring: bool = False) -> int:
        """Return a checkpoint's serial. It is 0 for one from another program or an earlier release.

        A restore raises an error that may pass, as it could pick the wrong file. A save goes on.
        """
        path = self._directory / name
        try:
            return int(reader.read_record(path, _SERIAL_RECORD) or 0)
        except (DamagedCheckpointError, ValueError):
            pass
        except OSError as error:
            if restoring and error.errno in _PASSING_ERRORS:
                raise
        # The file may yet prove readable, so it must not pass for the oldest and be deleted first.
        return _time_ns(path)

    def _names_to_carry_on(self) -> list[str]:
        """Return the checkpoints that the next index starts from. Refuse if another writer was here."""
        listed, trouble = self._listed()
        if trouble:
            warnings.warn(f"{trouble} It is being rebuilt.", stacklevel=3)
            # The lost index listed at most this many. The user may have put the older files there,
            # so they must not be deleted.
            listed = listed[-self._max_to_keep :]
        elif self._known is not None and not self._known.issuperset(listed):
            # An earlier release on another client knows nothing of the owner file.
            raise second_writer(self._directory, f"has changed {_INDEX}")
        return listed

    def _listed(self, restoring: bool = False) -> tuple[list[str], str]:
        """Return the checkpoints, oldest first, and what is wrong with the index, if anything."""
        path = self._directory / _INDEX
        try:
            names, consistent = in_place.read_either(path, _read_index)
        except FileNotFoundError:
            names = self._on_disk(restoring)
            return names, f"{path} is missing." if names else ""
        except (ValueError, RecursionError) as error:
            return self._on_disk(restoring), f"{path} is damaged: {error}."
        # The user may have edited "latest" to go back a step. One damaged digit looks the same, so
        # the edit is obeyed but reported.
        doubt = f'{path} was edited or damaged: "latest" is not the last of "all".'
        return names, "" if consistent else doubt

    def _on_disk(self, restoring: bool = False) -> list[str]:
        """Return every checkpoint in the directory, oldest first: by serial, and then by step.

        A file with no serial follows those that have both a lower step and an earlier time. Either
        alone can mislead: a step after a fresh start, and a time after a copy.
        """
        try:
            names = in_place.finished(os.listdir(self._directory))
        except FileNotFoundError:
            return []
        matches = filter(None, map(_NAME.fullmatch, names))
        files = [
            _Found(
                self._serial_of(m[0], restoring), int(m[1]), _time_ns(self._directory / m[0]), m[0]
            )
            for m in matches
        ]

        def place(file: _Found) -> tuple[int, int]:
            before = (f.serial for f in files if f.step < file.step and f.time_ns < file.time_ns)
            return file.serial or max(before, default=0), file.step

        return [file.name for file in sorted(files, key=place)]

    def _tags(self) -> list[re.Match[str]]:
        return list(filter(None, map(_TAG.fullmatch, os.listdir(self._directory))))

    def _clear_unfinished(self, wanted: set[str]) -> None:
        """Delete the files of earlier saves that failed or were killed, which would pile up otherwise."""
        if self._rotation.suspects() or all(tag[1] in wanted for tag in self._tags()):
            return
        # The index that dropped a file may not be durable yet, if its save was cut short.
        flush_names(self._directory)
        self._delete_loose(wanted)

    def _delete_loose(self, kept: Collection[str]) -> None:
        """Delete each tagged checkpoint that is not kept, and then every tag."""
        tags = self._tags()
        # Confirm after the listing, so that none of these tags can be a later writer's.
        self._lock.confirm()
        for tag in tags:
            try:
                if tag[1] not in kept:
                    (self._directory / tag[1]).unlink(missing_ok=True)
            except OSError as error:
                # The save does not depend on it. The tag stays, so the next save tries again.
                warnings.warn(f"An old checkpoint could not be deleted: {error}", stacklevel=3)
                continue
            with suppress(OSError):
                (self._directory / tag[0]).unlink()


def _time_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def _read_index(path: Path) -> tuple[list[str], bool]:
    """Return the listed names, ending in ``latest``, and whether ``all`` ends in that name too."""
    with errors_naming(path):
        index = json.loads(path.read_bytes())
    names: list[Any]
    if not isinstance(index, dict) or not isinstance(index.get("all"), list):
        raise ValueError('it has no list "all"')
    names = [*index["all"], index.get("latest")] if index["all"] or index.get("latest") else []
    for name in names:
        # Listed files are deleted in the end, so a name must not be able to point at any other file.
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a checkpoint's name")
    # A step that was saved twice keeps only its later place in the list.
    return list(dict.fromkeys(reversed(names)))[::-1], names[-1:] == index["all"][-1:]


#: For the names of the files that a saver writes, the function that raises unless one is whole.
_CHECKS: in_place.Checks = {_NAME: reader.verify, re.compile(re.escape(_INDEX)): _read_index}
