"""``durabench.publish``, which makes any file or folder durable under its name, whoever writes it.

The writer gets a path in a hidden staging folder. All that it wrote there is flushed, and only then
takes the real name. A crash at any moment leaves the old version or the new one, whole.
"""

import errno
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.checkpoint.files import StrPath, absolute, errors_naming
from durabench.checkpoint.io import folder_moves, mount_check, staging, trees
from durabench.checkpoint.io.directories import flush_names, make_directories

#: NFS and FUSE give these names to a file that was deleted while it was open.
_DELETED_WHILE_OPEN = (".nfs", ".fuse_hidden")


@contextmanager
def publish(path: StrPath) -> Iterator[Path]:
    """Yield a path at which to write a file or make a folder. It becomes ``path`` when the block ends.

    Close every file inside the block. Once the block has ended without an error, the new version is
    durable. A folder replaces the old folder whole. If the block fails, the old version stays.
    """
    publication = Publication(path)
    try:
        for folder in publication.recovered:
            warnings.warn(
                f"A crash had left {folder} half replaced. It is now whole.", stacklevel=3
            )
        yield publication.staged
        publication.commit()
    finally:
        publication.close()


class Publication:
    """One run of ``publish``, for callers whose steps are separate calls. Always ``close`` it.

    ``stage_in`` is a folder above the path to hold the staging folder, if its parent must not.
    """

    def __init__(self, path: StrPath, stage_in: Path | None = None) -> None:
        # A folder's name is often typed with a slash at its end, which ``Path`` drops.
        self.final = Path(os.path.realpath(absolute(Path(path))))
        self._directory = _staging_directory(self.final, stage_in)
        with errors_naming(self.final):
            _check_replaceable(self.final)
            make_directories(self._directory)
            #: The folders whose publication a crash had cut short, and that were finished just now.
            self.recovered = staging.recover(self._directory)
            try:
                self._mount = _checked_mount(self._directory)
                self._staging = staging.StagingFolder(self._directory)
            except PermissionError as error:
                error.add_note(
                    f"The new version is first written beside {self.final}, so that folder's parent "
                    "must be writable too. Name a folder one level further down."
                )
                raise
        self.staged = self._staging.path / self.final.name
        self._published = False

    def commit(self, keeps: Callable[[str], bool] = lambda name: False) -> None:
        """Flush what was staged, and put it in place.

        ``keeps`` says, by its relative path, whether an entry that only the old folder has may stay.
        """
        with errors_naming(self.final):
            self._check_staged()
            trees.flush(self.staged, self.final)
            make_directories(self.final.parent)
            trees.flush_ancestors(self.final.parent)
            self._staging.confirm()
            if trees.is_folder(self.staged):
                names = trees.names_in(self.staged)
                self._place_folder(keeps)
            else:
                names = [os.curdir]
                os.replace(self.staged, self.final)
            try:
                self._flush_new_name(names)
            except OSError as error:
                error.add_note("The new version is in place, but its name could not be flushed.")
                raise
        self._published = True

    def close(self) -> None:
        self._staging.discard(published=self._published)

    def _check_staged(self) -> None:
        self._staging.confirm()
        names = set(trees.names_in(self._staging.path)) - {staging.CLAIM, self.staged.name}
        if strays := sorted(name for name in names if not name.startswith(_DELETED_WHILE_OPEN)):
            raise ValueError(
                f"The block wrote {', '.join(strays)} beside the path that it was given, so nothing "
                "was published. Give publish the file's full name, or publish a folder."
            )
        if not trees.mode_of(self.staged):
            raise FileNotFoundError(
                errno.ENOENT, "The block wrote nothing at the path it was given", str(self.final)
            )
        old_mode = trees.mode_of(self.final)
        if old_mode and stat.S_ISDIR(old_mode) != trees.is_folder(self.staged):
            number = errno.EISDIR if stat.S_ISDIR(old_mode) else errno.ENOTDIR
            raise OSError(number, "A file and a folder cannot replace each other", str(self.final))

    def _place_folder(self, keeps: Callable[[str], bool]) -> None:
        leftovers = folder_moves.only_in_old(self.staged, self.final)
        doomed = [name for name in leftovers if not keeps(name)]
        # A rename would leave this process in a working directory that has been deleted.
        holds_us = Path(os.path.realpath("/proc/self/cwd")).is_relative_to(self.final)
        if trees.renames_folders_at_once(self._directory) and not holds_us:
            if not trees.names_in(self.final):
                os.replace(self.staged, self.final)
                return
            if doomed == leftovers and trees.exchange(self.staged, self.final):
                return
        folder_moves.move(self.staged, self.final, doomed)

    def _flush_new_name(self, names: list[str]) -> None:
        if not self._mount.local:
            # sshfs and GlusterFS drop the flush of a directory. They do pass on that of a file,
            # and on a server with a journal that commits the rename too.
            for name in names:
                trees.flush(self.final / name)
        flush_names(self.final.parent)
        # The rename changed two directories, and POSIX promises neither with the other.
        flush_names(self._staging.path)


def _staging_directory(final: Path, stage_in: Path | None) -> Path:
    """Return ``stage_in`` unless a link or a mount lies between, which a rename may not cross."""
    if stage_in:
        above = Path(os.path.realpath(stage_in))
        if above == final.parent.parent and not os.path.ismount(final.parent):
            return above
    return final.parent


def _check_replaceable(final: Path) -> None:
    mode = trees.mode_of(final)
    if mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "Only a regular file or a folder can be replaced", str(final))
    if stat.S_ISDIR(mode) and os.path.ismount(final):
        raise OSError(
            errno.EBUSY, "A mount cannot be replaced. Name a folder inside it", str(final)
        )


def _checked_mount(directory: Path) -> mount_check.Abilities:
    mount = mount_check.check(directory)
    if not mount.renames:
        raise mount_check.no_rename(directory)
    if not (mount.local or mount.flushes_again):
        raise OSError(
            errno.ENOTSUP,
            f"The mount of {directory} cannot flush a file that other code wrote. Nothing was "
            "saved. Use durabench.save, or another filesystem",
        )
    return mount
