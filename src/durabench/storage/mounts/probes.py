"""Finds out what a mount does with one file that is saved with every care, under each fault.

What such a save loses, any saver may lose. So the answers tell a saver's mistake from the mount's or the
server's. The file is written in a child, since any call on a mount can hang.
"""

import itertools
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from durabench.records.errors import UntestableError
from durabench.records.schema import MountFacts
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault
from durabench.storage.mounts.service import OUTAGE_S
from durabench.storage.mounts.site import Site, service_of
from durabench.system.processes.children import Channel, ChildError, ChildRaisedError, forked

_HALF_BYTES = 128 * KIB
_WAIT_S = 60.0
#: The room that the probes need.
PROBE_ROOM_BYTES = 32 * _HALF_BYTES


def _save(
    path: Path,
    data: bytes,
    refused: Collection[str],
    flush_again: bool = False,
    halfway: Callable[[], object] = lambda: None,
) -> None:
    """Save a file with every care that the mount allows."""
    staged = path if "rename" in refused else path.with_suffix(".staged")
    with staged.open("wb", buffering=0) as file:
        file.write(data[:_HALF_BYTES])
        halfway()
        file.write(data[_HALF_BYTES:])
        if "fsync" not in refused:
            os.fsync(file.fileno())
    if staged != path:
        staged.replace(path)
    if flush_again and "fsync" not in refused:
        _flush(path)
    if "dirsync" not in refused:
        _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class MountProbes:
    """The probes of one site."""

    def __init__(self, site: Site, refused: Collection[str]) -> None:
        self._site, self._refused = site, refused
        self._folders = (site.root / f"probe-{number}" / "files" for number in itertools.count())

    def facts(self, known: MountFacts, faults: Collection[Fault]) -> MountFacts:
        """Add to ``known`` the answers that bear on these faults."""
        found: dict[str, object] = {"survives_client_loss": (kept := self._survives())}
        if self._site.service and kept and Fault.POWER_CUT in faults:
            found["survives_power_cut"] = kept = self._survives(power_cut=True)
            found["survives_with_second_flush"] = kept or self._survives(True, flush_again=True)
        if self._site.service and Fault.LINK_LOSS in faults:
            found["on_link_loss"] = self._on_link_loss()
        return known.model_copy(update=found)

    def keeps_unflushed(self, while_held: Callable[[bytes], None] = lambda data: None) -> bool:
        """Return whether the bytes of a file that is open, and was never flushed, outlast the client."""
        folder, data = self._begin()

        def write_and_wait(channel: Channel) -> None:
            with (folder / "file").open("wb", buffering=0) as file:
                file.write(data)
                channel.send("written")
                channel.receive()

        with forked(write_and_wait) as child:
            self._finished(partial(child.receive, _WAIT_S), folder)
            while_held(data)
            self._site.lose_client(folder)
        return self._holds(folder, data[:KIB], whole=False)

    def _begin(self) -> tuple[Path, bytes]:
        folder = next(self._folders)
        folder.mkdir(parents=True)
        self._site.settle()
        return folder, os.urandom(2 * _HALF_BYTES)

    def _survives(self, power_cut: bool = False, flush_again: bool = False) -> bool:
        folder, data = self._begin()

        def save(channel: Channel) -> None:
            _save(folder / "file", data, self._refused, flush_again)
            channel.send("saved")

        with forked(save) as child:
            self._finished(partial(child.receive, _WAIT_S), folder)
            self._site.lose_client(folder)
        if power_cut:
            service_of(self._site).cut_power(after_commit=False)
        return self._holds(folder, data)

    def _on_link_loss(self) -> Literal["arrives", "raises", "vanishes", "hangs"]:
        (folder, data), service = self._begin(), service_of(self._site)

        def save(channel: Channel) -> None:
            def wait_for_the_drop() -> None:
                channel.send("halfway")
                channel.receive()

            _save(folder / "file", data, self._refused, halfway=wait_for_the_drop)
            channel.send("saved")

        failure = None
        with forked(save) as child:
            self._finished(partial(child.receive, _WAIT_S), folder)
            service.drop_link(OUTAGE_S)
            back_s = time.monotonic() + OUTAGE_S
            child.channel.send("go on")
            try:
                child.receive(_WAIT_S)
            except ChildError as error:
                failure = error
            time.sleep(max(back_s - time.monotonic(), 0))
            if not failure:
                self._site.settle()
            self._site.lose_client(folder)
        arrived = self._holds(folder, data)
        if failure:
            return "raises" if isinstance(failure, ChildRaisedError) else "hangs"
        return "arrives" if arrived else "vanishes"

    def _finished(self, receive: Callable[[], object], folder: Path) -> None:
        try:
            receive()
        except ChildError as error:
            self._site.lose_client(folder)
            trouble = str(error).replace(str(folder), "{dir}")
            raise UntestableError(
                f"With no fault at all, a small save on the mount {trouble}.",
                "Check the mount's options. durabench doctor shows what a mount refuses.",
            ) from None

    def _holds(self, folder: Path, data: bytes, whole: bool = True) -> bool:
        """Resume with a fresh client, and return whether it finds the data in the only file."""
        self._site.resume(folder)
        path = folder / "file"
        with suppress(OSError):
            found = path.read_bytes()
            return found == data if whole else found.startswith(data)
        return False
