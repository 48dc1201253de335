"""What can be tested on this machine, and how to get the rest. Each answer comes from trying it."""

import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from durabench.engines.plug.engine import PlugEngine
from durabench.engines.table import ENGINES
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import format_size
from durabench.records.targets import is_remote
from durabench.records.verdicts import EngineName
from durabench.runs.targets import images_on
from durabench.storage.abilities import ABILITIES, refusals_among
from durabench.storage.directory import Directory
from durabench.storage.facts import (
    UNLIMITED_BYTES,
    check_directory,
    describe_target,
    free_bytes,
    warnings,
)
from durabench.storage.filesystems import FILESYSTEMS
from durabench.storage.mounts.table import SERVICES, obstacle_of
from durabench.storage.storage import Storage
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.machine import available_memory_bytes, describe_machine
from durabench.system.processes.children import Channel, ChildError, forked
from durabench.system.scratch.folders import clear_leftovers, scratch_folder

_WAIT_S = 60
#: A process that waits for a hung FUSE daemon may outlive SIGKILL, and is left behind after this long.
_DEATH_WAIT_S = 5
_CHECK_THE_MOUNT = "Check that its mount and its server are running."
_LABEL_COLUMNS = 14


def examine(directories: list[Path], wait_s: float = _WAIT_S) -> Iterator[str]:
    """Yield the findings line by line, so that what was cleared is said even if a directory is bad.

    Only child processes touch the directories, and each line must come within ``wait_s``.
    """
    temporary = Path(tempfile.gettempdir())
    # Leftovers go first, because they may be what fills a directory.
    for place in dict.fromkeys([*directories, temporary]):
        yield from _required(partial(clear_leftovers, place), place, wait_s)
    paths = dict.fromkeys(
        Path(path)
        for directory in directories
        for path in _required(partial(_checked, directory), directory, wait_s)
    )
    yield from _machine()
    answering = []
    for path in paths:
        yield ""
        yield f"Target {path}"
        try:
            yield from _lines_from(partial(_target, path), wait_s)
            answering.append(path)
        except ChildError as error:
            yield _row("unknown", f"The next probe {error}, so the rest were not tried.")
            yield _row("", _CHECK_THE_MOUNT)
        except (KeyboardInterrupt, SystemExit):
            # The child was killed before it could remove its scratch folder.
            with suppress(ChildError):
                list(_lines_from(partial(clear_leftovers, path), _DEATH_WAIT_S))
            raise
    yield from _engines(_storage([*answering, temporary][0]))
    yield from _network_mounts()


def _lines_from(work: Callable[[], Iterable[str]], wait_s: float) -> Iterator[str]:
    """Do the work in a child, which is given up if it waits too long for a mount."""

    def send_lines(channel: Channel) -> None:
        for line in work():
            channel.send(line)
        channel.send(None)

    with forked(send_lines) as child:
        try:
            while (line := child.receive(wait_s)) is not None:
                yield line
        finally:
            child.kill(_DEATH_WAIT_S)


def _required(work: Callable[[], Iterable[str]], directory: Path, wait_s: float) -> list[str]:
    try:
        return list(_lines_from(work, wait_s))
    except ChildError as error:
        raise BadInputError(
            f"{str(directory)!r} cannot be examined: the first probe {error}. {_CHECK_THE_MOUNT}"
        ) from None


def _checked(directory: Path) -> list[str]:
    check_directory(directory)
    return [str(directory.resolve())]


def _storage(directory: Path) -> Directory:
    return Directory(directory, describe_target(directory, str(directory)))


def _row(label: str, text: str) -> str:
    return f"  {label:<{_LABEL_COLUMNS}} {text}"


def _machine() -> Iterator[str]:
    machine = describe_machine()
    free, total = format_size(available_memory_bytes()), format_size(machine.memory_bytes)
    yield "Machine"
    yield _row("system", f"{machine.system}, kernel {machine.kernel}")
    yield _row("processor", f"{machine.cpu}, {machine.cores} cores")
    yield _row("memory", f"{free} free of {total}")
    if machine.dirty_pages:
        settings = (f"{name.removeprefix('dirty_')}={v}" for name, v in machine.dirty_pages.items())
        yield _row("dirty pages", " ".join(settings))
    yield _row("libraries", ", ".join(map(" ".join, machine.libraries.items())))


def _target(directory: Path) -> Iterator[str]:
    storage = _storage(directory)
    target = storage.target
    yield _row("filesystem", f"{target.filesystem} ({target.mount_options})")
    if target.device:
        yield _row("device", f"{target.device}, cache: {target.write_cache or 'unknown'}")
    free = free_bytes(directory)
    yield _row("free space", "not reported" if free == UNLIMITED_BYTES else format_size(free))
    with scratch_folder(directory) as scratch:
        yield from _abilities(scratch)
        (scratch / "cached").write_bytes(b"probe")
        flush_tree(scratch)
        cold = evict_tree(scratch)
    yield _row("cold reads", "yes" if cold else "no: restores here are labelled warm")
    if obstacle := ENGINES[EngineName.BLOCK].obstacle(storage, 0):
        yield _row("like image", f"none: {obstacle.reason}")
    else:
        yield _row("like image", "yes: the power can be cut under an image with the same features")
    if is_remote(target):
        yield from _unseen(directory)
    for note in warnings(target):
        yield _row("warning", note.message)
        yield _row("", note.remedy)


def _abilities(scratch: Path) -> Iterator[str]:
    findings = {}
    for ability in ABILITIES:
        found = findings[ability] = ability.try_in(scratch)
        if found.refusal:
            yield _row(ability.label, f"refused ({found.refusal})")
        else:
            yield _row(
                ability.label, f"succeeds, but {found.flaw}" if found.flaw else ability.success
            )
    calls = (f"{call} ({reason})" for call, reason in refusals_among(findings).items())
    yield _row("refused calls", ", ".join(calls) or "none")


def _unseen(directory: Path) -> Iterator[str]:
    crash = f"durabench crash {shlex.quote(str(directory))}"
    yield _row("not shown", "One client cannot show whether a flush reached the server,")
    yield _row("", "or whether a lock keeps out other clients. Either command settles the first:")
    yield _row("", f"  {crash} --other-client DIR2")
    yield _row("", f"  {crash} --mount CMD --unmount CMD")


def _engines(directory: Directory) -> Iterator[str]:
    yield ""
    yield "Engines"
    for engine in ENGINES.values():
        if engine.name is EngineName.MOUNT:
            continue  # The section on network mounts covers it.
        storages: dict[str, Storage] = {engine.name: directory}
        if engine.name is EngineName.BLOCK:
            images = images_on(directory, list(FILESYSTEMS))
            storages = {f"{engine.name} {image.filesystem}": image for image in images}
        for label, storage in storages.items():
            yield from _readiness(label, engine.summary, engine.obstacle(storage, 0))
    yield _row(PlugEngine.name, PlugEngine.summary)


def _network_mounts() -> Iterator[str]:
    yield ""
    yield "Network mounts"
    for kind in SERVICES.values():
        yield from _readiness(kind.name, kind.summary, obstacle_of(kind))


def _readiness(label: str, summary: str, obstacle: UntestableError | None) -> Iterator[str]:
    if obstacle:
        yield _row(label, f"unavailable: {obstacle.reason}")
        yield _row("", obstacle.remedy)
    else:
        yield _row(label, f"ready: {summary}")
