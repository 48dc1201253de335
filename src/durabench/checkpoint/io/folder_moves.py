"""Puts a staged folder in place file by file, where no single rename can do it.

That is so in a mounted bucket, over an old folder on NFS, and for a folder that also holds other
files. A *move record* is made durable first. From then on the new version counts: whoever finds the
record after a crash finishes the moves. Every step can be repeated.

Hidden files go last, and old files are deleted only after them. So a format whose index is a hidden
file, as dcp's ``.metadata`` is, stays whole even for a reader that knows nothing of the record.
"""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path

from durabench.checkpoint.files import flush_path
from durabench.checkpoint.io import new_files, trees
from durabench.checkpoint.io.directories import flush_names, make_directories

RECORD = ".durabench-moves.json"
_VERSION = 1


def move(staged: Path, final: Path, delete: list[str]) -> None:
    """Move the flushed folder, which lies in a staging folder, into ``final``. Delete these there."""
    _check_kinds(staged, final)
    record = {
        "version": _VERSION,
        "target": str(final.relative_to(staged.parent.parent)),
        "delete": delete,
    }
    # The staging folder is what a later process must find, so its own name has to last too.
    flush_names(staged.parent.parent)
    flush_names(staged.parent)
    # The record gets its name only once it is whole.
    draft = staged.with_name(f"{RECORD}.draft")
    new_files.write(draft, json.dumps(record).encode())
    os.replace(draft, staged.with_name(RECORD))
    finish(staged.parent)


def is_unfinished(staging: Path) -> bool:
    return bool(trees.mode_of(staging / RECORD))


def finish(staging: Path) -> Path:
    """Do what is left of the staging folder's record, and return the folder that is now whole."""
    path = staging / RECORD
    # The process that wrote the record may have died before it could flush the name.
    flush_path(path)
    flush_names(staging)
    record = json.loads(path.read_bytes())
    if record["version"] != _VERSION:
        raise ValueError(f"A newer durabench wrote {path}. Upgrade, so that it can be finished.")
    final = _inside(staging.parent, record["target"])
    if final.is_symlink():
        raise ValueError(f"{path} names a link, which is not inside {staging.parent}.")
    _check_kinds(staging / final.name, final)
    _move_entries(staging / final.name, final)
    flush_names(final.parent)
    for name in record["delete"]:
        leftover = _inside(final, name)
        trees.delete(leftover)
        # In a bucket, a folder vanishes with its last file.
        with suppress(FileNotFoundError):
            flush_names(leftover.parent)
    # A record that came back after a power cut would delete the files of a later version.
    path.unlink(missing_ok=True)
    flush_names(staging)
    return final


def only_in_old(new: Path, old: Path) -> list[str]:
    """Return the relative paths of the old folder's entries that the new one lacks."""
    found = []
    for name in trees.names_in(old):
        if not trees.mode_of(new / name):
            found.append(name)
        elif trees.is_folder(new / name) and trees.is_folder(old / name):
            found += [f"{name}/{inner}" for inner in only_in_old(new / name, old / name)]
    return found


def _move_entries(source: Path, target: Path) -> None:
    make_directories(target)
    names = trees.names_in(source)
    for hidden in (False, True):
        for name in names:
            if name.startswith(".") != hidden:
                continue
            if trees.is_folder(source / name):
                _move_entries(source / name, target / name)
            else:
                os.replace(source / name, target / name)
                # On sshfs, only the flush of a file makes its new name durable.
                trees.flush(target / name)
        flush_names(target)


def _check_kinds(new: Path, old: Path) -> None:
    for name in set(trees.names_in(new)).intersection(trees.names_in(old)):
        if trees.is_folder(new / name) != trees.is_folder(old / name):
            raise OSError(
                errno.ENOTSUP,
                "A file and a folder cannot replace each other here. Nothing was changed",
                str(old / name),
            )
        if trees.is_folder(new / name):
            _check_kinds(new / name, old / name)


def _inside(folder: Path, name: str) -> Path:
    """Join the two. A record may have come with a downloaded folder, so it must not lead out of it."""
    path = folder / name
    resolved = Path(os.path.realpath(path.parent))
    if path.name == ".." or not resolved.is_relative_to(os.path.realpath(folder)):
        raise ValueError(f"A move record names {name!r}, which is not inside {folder}.")
    return path
