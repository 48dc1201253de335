"""Chooses the engine for a fault. What the user chose never falls back."""

from collections.abc import Callable
from dataclasses import dataclass

from durabench.engines.block import engine as block
from durabench.engines.live.io_errors import every_error
from durabench.engines.live.kills import every_kill
from durabench.engines.model import engine as model
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import choose
from durabench.records.schema import Note
from durabench.records.sizes import MIB, format_size
from durabench.records.verdicts import EngineName, Fault
from durabench.runs.places import Place
from durabench.storage.facts import free_bytes
from durabench.storage.filesystems import FilesystemSpec, like_target
from durabench.subjects.subject import Findings, Search
from durabench.system.scratch.folders import scratch_folder

FAULTS_OF = {
    EngineName.LIVE: (Fault.KILL, Fault.IO_ERROR),
    EngineName.BLOCK: (Fault.POWER_CUT,),
    EngineName.MODEL: (Fault.KILL, Fault.POWER_CUT),
}
_MODEL_EXTRA_BYTES = 64 * MIB


@dataclass(frozen=True)
class Way:
    """One engine's search for one fault."""

    engine: EngineName
    findings: Callable[[Search], Findings]
    #: It adds to another engine's states, so being unable to run leaves nothing untested.
    extra: bool = False


def parse_engine(text: str | None, with_filesystems: bool) -> EngineName | None:
    engine = None if text is None else EngineName(choose("engine", text, FAULTS_OF))
    if with_filesystems and engine not in (None, EngineName.BLOCK):
        raise BadInputError(f"--fs needs the block engine. Drop --fs, or --engine {engine}.")
    return engine


def can_mount(image: Place) -> bool:
    """Raises ``BadInputError`` for options that the kernel refuses."""
    assert image.filesystem
    try:
        block.check_available(image.filesystem)
        with scratch_folder(image.directory) as scratch:
            block.check_options(image.filesystem, scratch)
    except UntestableError:
        return False
    return True


def ways(
    fault: Fault,
    chosen: EngineName | None,
    place: Place,
    size_bytes: int,
    say: Callable[[Note], None],
    unproved: bool = False,
) -> list[Way]:
    """``unproved`` code gets the model's power cuts too, so that root is never the kinder judge."""
    if chosen and fault not in FAULTS_OF[chosen]:
        able = " or ".join(engine for engine, faults in FAULTS_OF.items() if fault in faults)
        reason = f"The {chosen} engine cannot make a {fault}."
        return [_unable(chosen, UntestableError(reason, f"Drop --engine, or choose {able}."))]
    if fault is Fault.IO_ERROR:
        return [Way(EngineName.LIVE, every_error)]
    if fault is Fault.POWER_CUT:
        way = _power_cuts(chosen, place, size_bytes, say)
        unasked = way.engine is EngineName.BLOCK and not (chosen or place.filesystem)
        if unproved and unasked and _model_can_add(size_bytes):
            return [way, Way(EngineName.MODEL, model.power_cuts, extra=True)]
        return [way]
    if chosen is EngineName.MODEL:
        return [Way(EngineName.MODEL, model.kills)]
    live = Way(EngineName.LIVE, every_kill)
    if chosen or not _model_can_add(size_bytes):
        return [live]
    return [live, Way(EngineName.MODEL, model.kills, extra=True)]


def _model_can_add(size_bytes: int) -> bool:
    return size_bytes <= _MODEL_EXTRA_BYTES and not _lack(model.check_available)


def _power_cuts(
    chosen: EngineName | None, place: Place, size_bytes: int, say: Callable[[Note], None]
) -> Way:
    if chosen is EngineName.MODEL:
        return Way(EngineName.MODEL, model.power_cuts)
    try:
        filesystem = place.filesystem or _like(place, size_bytes)
        block.check_available(filesystem)
    except UntestableError as error:
        if chosen or place.filesystem:
            return _unable(EngineName.BLOCK, error)
        if lack := _lack(model.check_available):
            both = UntestableError(
                f"{error.reason} {lack.reason}", f"{lack.remedy} Or: {error.remedy}"
            )
            return _unable(EngineName.MODEL, both)
        message = f"Power cuts on {place.target.name} come from the model. {error.reason}"
        say(Note(message=message, remedy=error.remedy))
        return Way(EngineName.MODEL, model.power_cuts)
    return Way(EngineName.BLOCK, lambda search: block.power_cuts(search, filesystem))


def _like(place: Place, size_bytes: int) -> FilesystemSpec:
    """A scratch filesystem of the target's own type, features and options."""
    filesystem = like_target(place.directory, place.target)
    block.check_available(filesystem)
    needed_bytes = block.disk_needed_bytes(filesystem, size_bytes)
    if needed_bytes > free_bytes(place.directory):
        raise UntestableError(
            f"The block engine needs {format_size(needed_bytes)} of space.", "Free that much."
        )
    return filesystem


def _lack(check: Callable[[], None]) -> UntestableError | None:
    try:
        check()
    except UntestableError as error:
        return error
    return None


def _unable(engine: EngineName, error: UntestableError) -> Way:
    def findings(search: Search) -> Findings:
        raise error

    return Way(engine, findings)
