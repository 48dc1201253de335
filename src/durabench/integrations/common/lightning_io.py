"""The ``CheckpointIO`` through which Lightning saves once the durable callback is set up.

It does not derive from Lightning's class, because it serves two packages that each have their own.
"""

import errno
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from durabench.checkpoint.background import BackgroundSaver
from durabench.checkpoint.files import NOT_OFFERED, StrPath
from durabench.checkpoint.format.tensor_pickles import PROTOCOL
from durabench.checkpoint.io import staging, trees
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.publishing import publish
from durabench.checkpoint.writer import save
from durabench.integrations.common import guards, wholeness
from durabench.integrations.common.parents import make_durable_parent

#: A step's own file and ``last.ckpt`` are asked for one after the other, and neither should wait.
_SAVES_IN_FLIGHT = 2


# With the protocol named, arrays are pickled as torch would, so that ``weights_only`` reads them.
_save = partial(save, pickle_protocol=PROTOCOL)


class _BackgroundSaver(BackgroundSaver):
    """Pickles as ``_save`` does."""

    _pickle_protocol = PROTOCOL


class DurableCheckpointIO:
    """Saves durably, and links or deletes a file only once every earlier save is durable.

    ``stock`` is Lightning's own IO, which still does the loading and the deleting.
    """

    def __init__(self, stock: Any, background: bool) -> None:
        self._stock = stock
        self._background = background
        self._saver: BackgroundSaver | None = None
        self._follower: ThreadPoolExecutor | None = None
        self._saves: list[Future[Any]] = []
        self._follow_ups: list[Future[None]] = []

    def start(self) -> None:
        """Begin a run. Outside one, nothing would wait for a save, so it then blocks."""
        if self._background and not self._saver:
            self._saver = _BackgroundSaver(_SAVES_IN_FLIGHT)
            self._follower = ThreadPoolExecutor(max_workers=1)

    def save_checkpoint(self, checkpoint: Any, path: StrPath, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("A durable checkpoint takes no storage_options.")
        file = guards.local_path(path)
        # A removal that is still waiting might name this very file.
        self._finish_follow_ups()
        make_durable_parent(file)
        if file.is_symlink():
            # The link was last.ckpt. To write through it would overwrite an older step's file.
            self._wait()
            _replace_link(file, partial(_save, checkpoint))
        elif self._saver:
            self._saves = [other for other in self._saves if not _succeeded(other)]
            self._saves.append(self._saver.save(checkpoint, file))
        else:
            _save(checkpoint, file)

    def link_checkpoint(self, target: StrPath, link: StrPath) -> None:
        self._after_saves(partial(_link, guards.local_path(target), guards.local_path(link)))

    def remove_checkpoint(self, path: StrPath) -> None:
        self._after_saves(partial(self._stock.remove_checkpoint, path))

    def load_checkpoint(self, path: StrPath, *arguments: Any, **options: Any) -> Any:
        self._wait()
        if not guards.is_url(path) and guards.local_path(path).is_file():
            # torch.load does not look at the checksums.
            wholeness.check_torch_file(guards.local_path(path))
        return self._stock.load_checkpoint(path, *arguments, **options)

    def teardown(self) -> None:
        saver, follower, self._saver, self._follower = self._saver, self._follower, None, None
        if saver and follower:
            follower.shutdown()
            self._saves = []
            with saver:
                self._finish_follow_ups()

    def _wait(self) -> None:
        if self._saver:
            self._saver.wait()
        self._finish_follow_ups()

    def _finish_follow_ups(self) -> None:
        while self._follow_ups:
            self._follow_ups.pop(0).result()

    def _after_saves(self, action: Callable[[], None]) -> None:
        if not self._follower:
            action()
            return
        earlier = [*self._saves, *self._follow_ups]
        self._saves = [other for other in self._saves if not other.done()]

        def follow_up() -> None:
            for work in earlier:
                work.result()
            action()

        self._follow_ups.append(self._follower.submit(follow_up))


def _succeeded(work: Future[Any]) -> bool:
    return work.done() and work.exception() is None


def _link(target: Path, link: Path) -> None:
    if target == link:
        return
    try:
        _replace_link(link, partial(os.symlink, os.path.relpath(target, link.parent)))
    except OSError as error:
        if error.errno not in (*NOT_OFFERED, errno.EPERM) or link.is_symlink():
            raise
        # Lightning also makes a copy where the filesystem has no links.
        with publish(link) as staged:
            shutil.copyfile(target, staged)
    else:
        # On sshfs, only the flush of a file makes a new name durable.
        trees.flush(target)


def _replace_link(link: Path, make: Callable[[Path], object]) -> None:
    """Put what ``make`` makes under this name in one step, and not where an old link points."""
    staging.recover(link.parent)
    folder = staging.StagingFolder(link.parent)
    try:
        make(folder.path / link.name)
        flush_names(folder.path)
        os.replace(folder.path / link.name, link)
        trees.flush(link)
        flush_names(link.parent)
        flush_names(folder.path)
    finally:
        folder.discard()
