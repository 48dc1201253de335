"""The rules that explain why a file came back with part of its data missing."""

from collections.abc import Sequence

from durabench.records.verdicts import EngineName, Fault
from durabench.report.analysis.cause_kinds import Cause, CauseKind
from durabench.report.analysis.crash_evidence import CrashEvidence
from durabench.report.analysis.unflushed import with_parents
from durabench.report.wording import listed

_USE_A_TEMPORARY_FILE = (
    "Write a temporary file in the same directory, fsync it, rename it into place, then fsync the "
    "directory."
)
_MOST_FILES_NAMED = 2


def named(paths: Sequence[str]) -> str:
    return listed(paths, _MOST_FILES_NAMED)


def is_or_are(paths: Sequence[str]) -> str:
    """Write "a is" or "a and b are"."""
    return f"{named(paths)} {'is' if len(paths) == 1 else 'are'}"


def caught_while_overwriting(crash: CrashEvidence) -> Cause | None:
    return _overwritten(crash, [p for p in crash.damaged_files if p in crash.half_written])


def overwritten_and_unflushed(crash: CrashEvidence) -> Cause | None:
    return _overwritten(crash, list(crash.damaged_files))


def _overwritten(crash: CrashEvidence, candidates: list[str]) -> Cause | None:
    paths = tuple(filter(crash.is_overwritten, candidates))
    if not paths or not crash.nothing_whole:
        return None
    if _may_be_only_logs(crash, paths):
        return None
    if cause := _copied(crash, paths, "overwritten"):
        return cause
    copy = "copy of" if len(paths) == 1 else "copies of"
    return Cause(
        CauseKind.OVERWRITES_IN_PLACE,
        paths,
        f"The only {copy} {is_or_are(paths)} overwritten in place.",
        f"{_USE_A_TEMPORARY_FILE} A move from another filesystem, as from TMPDIR, overwrites too.",
    )


def _may_be_only_logs(crash: CrashEvidence, overwritten: Sequence[str]) -> bool:
    """Return whether an audit's check may have failed on one of the other damaged files instead."""
    others = [file for path, file in crash.damaged_files.items() if path not in overwritten]
    if crash.saves_known or not others:
        return False
    # Only the model engine can tell a file that is written over from one that is appended to.
    guessed = crash.outcome.engine is not EngineName.MODEL
    return guessed or any(file.renamed_unflushed for file in others)


def _copied(crash: CrashEvidence, paths: Sequence[str], verb: str) -> Cause | None:
    if not (copies := tuple(filter(crash.is_copied, paths))):
        return None
    # The events do not name a copy's source. It may be any file that the save had already written.
    earlier = crash.written_in_save_before(crash.at_fault.files[copies[0]].opened_at)
    if earlier - set(copies) - crash.roles.side_files:
        return Cause(
            CauseKind.COPIES_INSTEAD_OF_RENAMING,
            copies,
            f"{is_or_are(copies)} {verb} in place by a copy of another file.",
            "Fsync the finished file and rename it into place instead of copying it, then fsync "
            "the directory. If it must stay, or is on another filesystem, copy it to a temporary "
            "name beside the checkpoint and rename that.",
        )
    return Cause(
        CauseKind.COPIES_INTO_PLACE,
        copies,
        f"{is_or_are(copies)} {verb} in place by a copy of another file. A move from another "
        "filesystem, as from TMPDIR, is such a copy.",
        "Make the temporary file in the checkpoint's own directory, or point TMPDIR there, so that "
        "it can be renamed. Fsync it before the rename, and the directory after it.",
    )


def written_after_flush(crash: CrashEvidence) -> Cause | None:
    paths = tuple(
        path
        for path, file in crash.damaged_files.items()
        # A writer may flush as it goes. That is a mistake only if the last write gets no flush.
        if file.written_after_flush and (file.renamed_unflushed or not crash.will_be_flushed(path))
    )
    if not paths or not (crash.power_cut or crash.damaged_files[paths[0]].renamed_unflushed):
        return None
    return Cause(
        CauseKind.WRITES_AFTER_FLUSH,
        paths,
        f"{crash.damaged_files[paths[0]].first_path} is fsynced before all its data is written, as "
        "when a buffer empties only on close, or a store to a mapping comes late. "
        f"So {named(paths)} can come back empty or damaged.",
        "Call flush() on the file (fflush in C) before fsync, and write nothing to it afterwards, "
        "even through a mapping.",
    )


def renamed_before_flush(crash: CrashEvidence) -> Cause | None:
    paths = tuple(path for path, file in crash.damaged_files.items() if file.renamed_unflushed)
    if not paths or not crash.nothing_whole:
        return None
    # Flushing the renamed files would not be enough if the save flushes none of its others either.
    if crash.saves_known and (wider := never_flushed(crash)) and set(wider.paths) - set(paths):
        return wider
    return Cause(
        CauseKind.RENAMES_BEFORE_FLUSH,
        paths,
        f"{is_or_are(paths)} renamed into place before {'its' if len(paths) == 1 else 'their'} data "
        "is flushed.",
        "Fsync each file before the rename, and the directory after it.",
    )


def never_flushed(crash: CrashEvidence) -> Cause | None:
    def finished(path: str) -> bool:
        if crash.saves_known:
            return crash.damaged_files[path].written_by <= crash.at_fault.saves_acked
        # With no acknowledgements to go by, blame only what is whole and will never be flushed.
        return path not in crash.half_written and not crash.will_be_flushed(path)

    paths = tuple(filter(finished, crash.damaged_files))
    if not paths or not crash.power_cut:
        return None
    # An audit's check may read any of the damaged files, so all of them must have this mistake.
    if not crash.saves_known and len(paths) < len(crash.damaged_files):
        return None
    also = ""
    if any(name in crash.lost_names for name in with_parents(paths[0])):
        also = ", nor of its directory" if len(paths) == 1 else ", nor of their directories"
    start = "The save is acknowledged with" if crash.saves_known else "There is"
    return Cause(
        CauseKind.NEVER_FLUSHES_FILE,
        paths,
        f"{start} no flush of {named(paths)}{also}.",
        "Fsync each file, and after any rename its directory, before reporting success.",
    )


def left_incomplete(crash: CrashEvidence) -> Cause | None:
    if not crash.nothing_whole or not crash.unfinished_save:
        return None
    if not crash.shows_naming:
        return _incomplete_under_any_name(crash)
    # A loader that follows a pointer does not look at the new files until the pointer has moved.
    if any(map(crash.is_replaced_by_every_save, crash.names_to_come)):
        return None
    files = crash.at_fault.files
    begun = {p for p in files if files[p].made_by == crash.unfinished_save and crash.is_present(p)}
    missing = [*crash.damaged_files, *crash.names_to_come, *crash.lost_names]
    checkpoints = []
    for path in missing:
        # The checkpoint is the outermost new folder around the path, or else the file itself.
        outermost = next((name for name in with_parents(path) if name in begun), None)
        if outermost and (outermost != path or path in crash.damaged_files):
            checkpoints.append(outermost)
    if not (paths := tuple(dict.fromkeys(checkpoints))):
        return None
    return Cause(
        CauseKind.EXPOSES_INCOMPLETE_FILE,
        paths,
        f"The loader resumes from the newest checkpoint, {named(paths)}, although it is incomplete.",
        "Write under a temporary name and rename when whole, or fall back to the one before.",
    )


def loaded_while_temporary(crash: CrashEvidence) -> Cause | None:
    """Blame an incomplete temporary file, if loading began to fail as soon as it was created."""
    paths = tuple(
        path
        for path, file in crash.at_fault.files.items()
        if path in crash.roles.fatal_when_empty
        and crash.is_temporary(path)
        and crash.may_be_read(path)
        and (path in crash.half_written or (crash.power_cut and file.unflushed))
    )
    if not paths or not crash.nothing_whole:
        return None
    return Cause(
        CauseKind.LOADS_TEMPORARY_FILE,
        paths,
        f"Loading fails while the temporary file {named(paths)} is incomplete, as when the "
        "loader's pattern matches its name.",
        "Give the temporary file a name that the loader does not match, or make the loader skip it.",
    )


def torn_at_the_start(crash: CrashEvidence) -> Cause | None:
    """Explain a job that cannot go on after the one save of a scenario, such as the first of all."""
    # After an I/O error the writer goes on, and may clean up in ways that the trial does not show.
    if not crash.outcome.scenario or crash.shows_naming or crash.outcome.fault is Fault.IO_ERROR:
        return None
    return _incomplete_under_any_name(crash)


def _incomplete_under_any_name(crash: CrashEvidence) -> Cause | None:
    """Name the incomplete files, when the trial is too short to show how checkpoints are named."""
    files = crash.at_end.files.values()
    if not crash.saves_known and sum(f.has_data and f.flushed_by is not None for f in files) > 1:
        return None  # The program may be a database, which writes in place by design.
    if not (paths := tuple(crash.damaged_files)):
        return None
    if len(paths) == 1 and (cause := _copied(crash, paths, "written")):
        return cause
    it = "it was" if len(paths) == 1 else "they were"
    return Cause(
        CauseKind.EXPOSES_INCOMPLETE_FILE,
        paths,
        f"{is_or_are(paths)} left incomplete under the name {it} written to.",
        _USE_A_TEMPORARY_FILE,
    )
