"""A client that the user's two commands start and stop: ``--mount`` and ``--unmount``.

durabench stays the ancestor of whatever the mount command starts, even of a daemon that detaches. So it
can kill those processes, and no others, as the loss of their node would.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.system.linux.fuse_device import DEVICE
from durabench.system.linux.mount_table import Mount, mount_table
from durabench.system.processes import waits
from durabench.system.processes.children import (
    Channel,
    Child,
    describe_exit,
    forked,
    readable,
    uninterrupted,
)
from durabench.system.processes.descendants import descendants
from durabench.system.scratch.folders import remove_tree

CACHE = "{cache}"
_PLACEHOLDER = re.compile(r"(?<!\$)(['\"]?)\{(dir|cache)\}\1")
_COMMAND_WAIT_S, _POLL_S = 120.0, 0.01
#: A command that has ended with status 0 gets this long for the mount to appear or go.
_LAG_S = 10.0
_SAMPLE_BYTES = 64
#: Of what a failed command printed, so many lines from each end are shown.
_QUOTED_LINES = 3


def mounts_holding(directory: Path) -> list[Mount]:
    """Return the mounts at or above a resolved path, without a call on any of them."""
    return [mount for mount in mount_table() if directory.is_relative_to(mount.point)]


class UserClient:
    """The client of one directory. Its failures are ``UntestableError``s."""

    def __init__(self, directory: Path, mount: str, unmount: str, workspace: Path) -> None:
        self.directory, self._cache, self._log = directory, workspace / "cache", workspace / "log"
        self._commands = {"--mount": mount, "--unmount": unmount}
        self._before = mounts_holding(directory)
        self._life = ExitStack()
        self._keeper: Child | None = None
        #: What the last command that failed had printed. It may hold secrets, so it is never stored.
        self._complaint = ""
        #: The files that held a copy of data on its way to the server, and so must go with the client.
        self._cached: list[Path] = []

    @property
    def names_its_cache(self) -> bool:
        return CACHE in self._commands["--mount"]

    @property
    def mounted(self) -> bool:
        return len(mounts_holding(self.directory)) > len(self._before)

    def daemons(self) -> list[int]:
        """Return the ids of the processes that the mount command has left running."""
        return descendants(self._keeper.pid) if self._keeper else []

    def check_killable(self) -> None:
        """Raise ``BadInputError`` if the mount is FUSE, and some other process serves it."""
        serving = False
        for link in self._open_files():
            with suppress(OSError):
                serving |= str(link.readlink()) == DEVICE
        mounts = (mount for mount in mounts_holding(self.directory) if mount not in self._before)
        if not serving and any(mount.is_fuse for mount in mounts):
            raise BadInputError(
                "The mount's daemon is not a process that durabench can kill, as when systemd or sudo "
                "starts it. Run the client itself in --mount, or mount it twice and use --other-client."
            )

    def _open_files(self) -> list[Path]:
        return [link for pid in self.daemons() for link in Path(f"/proc/{pid}/fd").glob("*")]

    def mount(self) -> None:
        self._cache.mkdir(exist_ok=True)
        self._keeper = self._life.enter_context(self._running("--mount"))
        self._wait(
            "--mount", self._keeper, lambda: self.mounted, "mounted nothing at the directory"
        )

    def kill(self) -> None:
        self._life.close()
        self._keeper = None

    def unmount(self) -> None:
        """Run the command, and discard the cache. Its status counts only if the mount stays."""
        with self._running("--unmount") as child:
            readable([child.channel.fileno()], _COMMAND_WAIT_S)
            self._wait("--unmount", child, lambda: not self.mounted, "left the mount in place")
        self.kill()
        remove_tree(self._cache)
        self._cached = [path for path in self._cached if path.exists()]

    @contextmanager
    def watching_cache(self) -> Iterator[Callable[[bytes], None]]:
        """Yield a function that finds the daemons' open files which begin with some data.

        The block must restart the client. If the unmount leaves one of those files, that is an error.
        """

        def look_for(data: bytes) -> None:
            for link in self._open_files():
                with suppress(OSError):
                    if link.is_file() and not link.readlink().is_relative_to(self.directory):
                        with link.open("rb") as file:
                            if file.read(_SAMPLE_BYTES) == data[:_SAMPLE_BYTES]:
                                self._cached.append(link.readlink())

        yield look_for
        if self._cached:
            raise BadInputError(
                f"The client's copy of an open file is still in {self._cached[0].parent} after "
                "--unmount, so the next client could upload what a lost node would have taken with it. "
                f"Give the client {CACHE} as the folder for its cache, or delete the cache in "
                "--unmount. If that folder is the storage itself, name it in --other-client instead."
            )

    def with_complaint(self, error: UntestableError) -> str:
        return f"{error} It printed:\n{self._complaint}" if self._complaint else str(error)

    @contextmanager
    def _running(self, flag: str) -> Iterator[Child]:
        paths = {"dir": self.directory, "cache": self._cache}
        command = _PLACEHOLDER.sub(lambda m: shlex.quote(str(paths[m[2]])), self._commands[flag])
        # Clients that are not told where to keep their cache mostly follow these.
        variables = os.environ | dict.fromkeys(("XDG_CACHE_HOME", "TMPDIR"), str(self._cache))

        def keep(channel: Channel) -> None:
            with self._log.open("wb") as log:
                status = subprocess.call(command, shell=True, env=variables, stdout=log, stderr=log)
            channel.send(status)
            with suppress(ChildProcessError):
                while True:
                    os.wait()
            channel.receive()

        with forked(keep) as child:
            yield child

    def _wait(self, flag: str, child: Child, done: Callable[[], bool], undone: str) -> None:
        deadline_s, status = time.monotonic() + _COMMAND_WAIT_S, None
        while not done():
            if status is None and readable([child.channel.fileno()], 0):
                status, deadline_s = child.receive(_LAG_S), time.monotonic() + _LAG_S
            elif status or time.monotonic() > deadline_s:
                how = "is still running" if status is None else describe_exit(status)
                lines = self._log.read_text(errors="replace").strip().splitlines()
                lines[_QUOTED_LINES:-_QUOTED_LINES] = ["..."] if lines[2 * _QUOTED_LINES :] else []
                self._complaint = "\n".join(lines)
                raise UntestableError(
                    f"The command of {flag} {how}, and {undone}.", "Check it by hand."
                )
            waits.tick()
            time.sleep(_POLL_S)


@contextmanager
def user_client(directory: Path, mount: str, unmount: str, workspace: Path) -> Iterator[UserClient]:
    """Keep the directory mounted until the block ends. A first mount that fails is bad input."""
    client = UserClient(directory, mount, unmount, workspace)
    try:
        try:
            client.mount()
        except UntestableError as error:
            raise BadInputError(client.with_complaint(error)) from None
        client.check_killable()
        yield client
    finally:
        with uninterrupted():
            # A command such as "fusermount -u" fails for as long as the client has work in hand.
            with suppress(PermissionError):
                client.kill()
            if client.mounted:
                try:
                    client.unmount()
                except UntestableError as error:
                    print(f"{error.reason} Unmount {directory} by hand.", file=sys.stderr)
