"""From the flags that concern network mounts, to storage that has been probed, and its faults."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import quoted
from durabench.records.schema import MountFacts, Note
from durabench.records.targets import is_remote, mount_faults_of
from durabench.records.verdicts import MOUNT_FAULTS, Fault
from durabench.runs.request import Request
from durabench.runs.targets import typed_target
from durabench.runs.workloads import names_every_fault
from durabench.storage.directory import Directory
from durabench.storage.facts import describe_target
from durabench.storage.mounts.other_client import WithOtherClient
from durabench.storage.mounts.restartable import Restartable
from durabench.storage.mounts.site import NetworkMount
from durabench.storage.mounts.user_client import CACHE, UserClient, user_client
from durabench.storage.storage import Storage
from durabench.system.linux.mount_table import mount_of
from durabench.system.scratch.folders import scratch_folder

_CLIENT_REMEDY = (
    "Mount it so that fsync or close returns only when the server has the file, as rclone does with "
    "--vfs-cache-mode off, and JuiceFS without --writeback."
)
_CACHE_UNSEEN = Note(
    message=f"--mount does not use {CACHE}, so a pass under client-loss holds only if the client keeps "
    "no cache on disk, or if --unmount deletes it.",
    remedy=f"Give the client {CACHE} as the folder for its cache.",
)


@contextmanager
def own_mount(request: Request, ranks_launched: int = 1) -> Iterator[Request]:
    """Check the flags for the user's own mount. With ``--mount``, keep it mounted until the block ends."""
    _check_flags(request, ranks_launched)
    if request.mount is None or request.unmount is None:
        yield request
        return
    directory = Path(os.path.realpath(typed_target(request.directories[0])[0]))
    _check_unmounted(directory, request.mount)
    with (
        scratch_folder(Path(tempfile.gettempdir())) as workspace,
        user_client(directory, request.mount, request.unmount, workspace) as client,
    ):
        yield replace(request, client=client)


def _check_flags(request: Request, ranks_launched: int) -> None:
    given = {"--mount": request.mount, "--unmount": request.unmount}
    given |= {"--other-client": request.other_client}
    flags = [flag for flag, text in given.items() if text is not None]
    if not flags:
        return
    if empty := [flag for flag in flags if not str(given[flag]).strip()]:
        raise BadInputError(f"{empty[0]} is empty. Give it a value, or leave it out.")
    if flags not in (["--mount", "--unmount"], ["--other-client"]):
        raise BadInputError("Give both --mount and --unmount, or else --other-client alone.")
    if len(request.directories) != 1:
        raise BadInputError(f"{flags[0]} is about one directory. Name it, and no other.")
    if request.filesystems:
        raise BadInputError(f"{flags[0]} tests your mount, and --fs one of its own. Drop either.")
    if request.mount and ranks_launched > 1:
        raise BadInputError("Each of torchrun's ranks would run --mount. Use --other-client.")


def _check_unmounted(directory: Path, command: str) -> None:
    """A client that durabench did not start may hold the user's own unsent files."""
    try:
        mount = mount_of(next(path for path in (directory, *directory.parents) if path.exists()))
    except OSError as error:
        raise BadInputError(
            f"{directory} cannot be reached ({error.strerror}). If it is a dead mount, unmount it."
        ) from None
    named = mount and (mount.point == directory or f" {mount.point} " in f" {command} ")
    if mount and named and is_remote(describe_target(mount.point, "")):
        raise BadInputError(
            f"{mount.point} is already mounted, and durabench kills only a client that it started. "
            "Unmount it, or give --mount an empty folder of its own."
        )


def with_client(directory: Directory, request: Request) -> Storage:
    """Return the directory as a mount whose client can be lost, if the flags make it one."""
    if not (request.client or request.other_client):
        return directory
    if not is_remote(directory.target):
        raise BadInputError(
            f"{directory.target.name} is on {directory.target.filesystem}, which has no client to lose. "
            "Name a directory on the network mount."
        )
    facts = MountFacts(
        access="commands" if request.client else "other-client", client_remedy=_CLIENT_REMEDY
    )
    target = directory.target.model_copy(update={"mount": facts})
    same = (directory.directory, target, directory.refused, directory.hosts)
    if request.client:
        return Restartable(*same, client=request.client)
    return WithOtherClient(*same, other=_other_mount(str(request.other_client), directory))


def _other_mount(text: str, directory: Directory) -> Path:
    other = Path(text).expanduser().resolve()
    if not os.path.isdir(other):
        raise BadInputError(f"--other-client {quoted(text)} is not a directory. Mount it first.")
    if other.stat().st_dev == directory.directory.stat().st_dev:
        raise BadInputError(
            f"--other-client {quoted(text)} shares its cache with {directory.target.name}. Mount the "
            "storage a second time, and give NFS the option nosharecache."
        )
    return other


def notes_on(client: UserClient | None) -> list[Note]:
    return [_CACHE_UNSEEN] if client and not client.names_its_cache else []


def with_mount_faults(
    faults: tuple[Fault, ...], request: Request, storages: Sequence[Storage]
) -> tuple[Fault, ...]:
    """Add the faults that only mounts have, unless the user chose the faults one by one."""
    possible = {fault for storage in storages for fault in mount_faults_of(storage.target)}
    if not possible and (named := [fault for fault in faults if fault in MOUNT_FAULTS]):
        raise BadInputError(
            f"The fault {named[0]} needs a network mount. Add --fs sshfs, s3fs, rclone or nfs, or name "
            "a directory on a mount of your own."
        )
    by_default = not request.faults and Fault.POWER_CUT in faults
    if not (by_default or names_every_fault(request.faults)):
        return faults
    engine = request.chosen_engine()
    added = (f for f in MOUNT_FAULTS if f in possible and (not engine or f in engine.faults))
    return tuple(dict.fromkeys([*faults, *added]))


def probed(storage: Storage, faults: Collection[Fault]) -> Storage:
    """Return a mount with the facts that its probes find, or with the reason why it cannot be used."""
    if not isinstance(storage, NetworkMount) or storage.unavailable:
        return storage
    try:
        return storage.probed(faults)
    except UntestableError as error:
        return replace(storage, unavailable=error)
    except OSError as error:
        reason = f"The mount failed while it was being tried out ({error.strerror})."
        return replace(storage, unavailable=UntestableError(reason, "Check the client's options."))
