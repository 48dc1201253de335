"""``Saver``: numbered checkpoints in one directory, of which the newest few are kept.

The file ``checkpoint.json``, called the index, lists the checkpoints that are kept. A save makes
the new file durable, then the new index, and only then deletes old files.
"""

import json
import operator
import os
import re
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from durabench.checkpoint import fallback, reader, writer
from durabench.checkpoint.files import StrPath
from durabench.checkpoint.format.unpickling import MapLocation
from durabench.checkpoint.io.locks import WriterLock, second_writer
from durabench.checkpoint.io.replace import replacing

_INDEX = "checkpoint.json"
_NAME = re.compile(r"iteration_(-?[0-9]+)\.pth")
#: A tag is an empty file beside a checkpoint. It says that the saver may delete that checkpoint
#: whenever the index does not list it. A file without a tag may be the user's, and is never deleted.
_TAG = re.compile(rf"\.({_NAME.pattern})\.loose")
_READ_ATTEMPTS = 20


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
        self._lock = WriterLock(self._directory)
        #: Every name that the index can hold unless another writer has changed it. It is ``None``
        #: until the index has been read under the current lock.
        self._known: set[str] | None = None

    def save(self, save_dict: object, global_step: int) -> None:
        """Return once the file and the index are on stable storage."""
        name = f"iteration_{operator.index(global_step):d}.pth"
        with self._lock.writing() as fresh:
            if fresh:
                self._known = None
            listed = self._names_to_carry_on()
            # If this save fails, the index still lists all of these, even files deleted by hand.
            self._known = {*listed, name}
            older = [old for old in listed if old != name and (self._directory / old).exists()]
            kept = [*older, name][-self._max_to_keep :]
            # Tag the new file and those to be dropped first. Then, wherever a crash comes, a later
            # save knows that it may delete them.
            new = [] if os.path.lexists(self._directory / name) else [name]
            for loose in (*new, *(other for other in older if other not in kept)):
                (self._directory / f".{loose}.loose").touch()
            writer.save(save_dict, self._directory / name)
            with replacing(self._directory / _INDEX) as index:
                index.write(json.dumps({"all": kept, "latest": name}).encode())
            # Until now, the index on the disk could still have listed the old files.
            self._delete_loose(kept)

    def restore(self, map_location: MapLocation = None, *, weights_only: bool = True) -> Any:
        """Return the newest state that verifies, or ``None`` if the directory never held one.

        It warns about each checkpoint that it had to skip, and raises ``DamagedCheckpointError`` if
        it had to skip them all.
        """
        load = partial(reader.load, map_location=map_location, weights_only=weights_only)
        for _ in range(_READ_ATTEMPTS):
            listed, trouble = self._listed()
            troubles = [trouble] if trouble else []
            found = fallback.first_whole(self._paths(listed), load, troubles)
            # If the index has changed, a writer deleted those files meanwhile, so try again.
            if not troubles or self._listed() == (listed, trouble):
                break
        if not found:
            unlisted = self._paths([name for name in self._on_disk() if name not in listed])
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

    def _paths(self, names: list[str]) -> list[Path]:
        return [self._directory / name for name in reversed(names)]

    def _names_to_carry_on(self) -> list[str]:
        """Return the checkpoints that the next index starts from. Refuse if another writer was here."""
        listed, trouble = self._listed()
        if trouble:
            warnings.warn(f"{trouble} It is being rebuilt.", stacklevel=3)
            # The lost index listed at most this many. The user may have put the older files there,
            # so they must not be deleted.
            listed = listed[-self._max_to_keep :]
        elif self._known is not None and not self._known.issuperset(listed):
            # On a network mount, the lock may keep out only the writers on this host.
            raise second_writer(self._directory, f"has changed {_INDEX}")
        return listed

    def _listed(self) -> tuple[list[str], str]:
        """Return the checkpoints, oldest first, and what is wrong with the index, if anything."""
        path = self._directory / _INDEX
        try:
            names, consistent = _parse_index(path.read_bytes())
        except FileNotFoundError:
            names = self._on_disk()
            return names, f"{path} is missing." if names else ""
        except (ValueError, RecursionError) as error:
            return self._on_disk(), f"{path} is damaged: {error}."
        # The user may have edited "latest" to go back a step. One damaged digit looks the same, so
        # the edit is obeyed but reported.
        doubt = f'{path} was edited or damaged: "latest" is not the last of "all".'
        return names, "" if consistent else doubt

    def _on_disk(self) -> list[str]:
        try:
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self._directory)))
        except FileNotFoundError:
            return []
        return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]

    def _delete_loose(self, kept: list[str]) -> None:
        """Delete each tagged checkpoint that is not kept, and then every tag."""
        for tag in filter(None, map(_TAG.fullmatch, os.listdir(self._directory))):
            try:
                if tag[1] not in kept:
                    (self._directory / tag[1]).unlink(missing_ok=True)
            except OSError as error:
                # The save is durable anyway. The tag stays, so the next save tries again.
                warnings.warn(f"An old checkpoint could not be deleted: {error}", stacklevel=3)
                continue
            with suppress(OSError):
                (self._directory / tag[0]).unlink()


def _parse_index(text: bytes) -> tuple[list[str], bool]:
    """Return the listed names, ending in ``latest``, and whether ``all`` ends in that name too."""
    index = json.loads(text)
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
