"""The rules that explain why a crash state has the wrong set of files, each of which may be whole."""

from durabench.records.verdicts import Fault, Verdict
from durabench.report.analysis.cause_kinds import Cause, CauseKind
from durabench.report.analysis.crash_evidence import CrashEvidence
from durabench.report.analysis.data_causes import is_or_are, named
from durabench.report.analysis.unflushed import Deletion, parent, with_parents, within


def leftovers(crash: CrashEvidence) -> Cause | None:
    # After an I/O error the writer goes on, and may clean up in ways that the trial does not show.
    # Without a journal, a damaged filesystem may be what stops the next save.
    if crash.outcome.fault is Fault.IO_ERROR or crash.on_image_without_journal:
        return None
    state = crash.at_fault
    made = [path for path, file in state.files.items() if file.made_by == crash.unfinished_save]
    left = [path for path in made if not crash.is_replaced_by_every_save(path)]
    left = [path for path in left if not crash.is_overwritten(path)]
    if not crash.shows_naming:
        # Any other name may be one that every save replaces.
        left = [path for path in left if crash.is_temporary(path)]
    if crash.power_cut:
        left += [
            deletion.path
            for deletion in state.unflushed_deletions
            if deletion.written_by == deletion.deleted_by
            and crash.damage.may_have_undone(deletion.position)
        ]
    distinct = dict.fromkeys(left)
    if not (paths := tuple(path for path in distinct if parent(path) not in distinct)):
        return None
    return Cause(
        CauseKind.TRIPS_OVER_LEFTOVERS,
        paths,
        f"The next save trips over leftovers of the unfinished one, such as {named(paths)}.",
        "Remove or reuse leftovers at the start of a save.",
    )


def _harmful_deletions(crash: CrashEvidence) -> list[Deletion]:
    state = crash.at_fault
    if not (crash.nothing_whole or crash.rolled_back_past(crash.surviving_save)):
        return []
    if not crash.saves_known and any(
        file.has_data and not file.unflushed and crash.is_present(path)
        for path, file in state.files.items()
        if path not in crash.lost_names and path not in crash.half_written
    ):
        return []  # The program has made a file durable, which may be the replacement.
    # It does no harm to delete a checkpoint that is older than the one which survives.
    return [
        deletion
        for deletion in state.deletions
        if deletion.written_by == crash.surviving_save < deletion.deleted_by
        and crash.may_be_read(deletion.path)
        and not crash.damage.surely_undid(deletion.position)
        and not crash.damage_may_explain_more_than(deletion)
        and not crash.may_clear_a_leftover(deletion)
        # A file that no event shows was a checkpoint only if a save makes its name again.
        and (not deletion.unseen or deletion.path in crash.at_end.files)
    ]


def _outermost(paths: list[str]) -> tuple[str, ...]:
    """Return the paths that lie inside none of the others, the last one first."""
    distinct = dict.fromkeys(reversed(paths))
    return tuple(path for path in distinct if distinct.keys().isdisjoint(with_parents(path)[:-1]))


def replaced_in_two_steps(crash: CrashEvidence) -> Cause | None:
    """Blame a name that a save removes and then makes again, since no order of the two is safe."""
    names = []
    for deletion in _harmful_deletions(crash):
        later = crash.calls_in_save_after(deletion.position)
        remade = {e.paths[-1] for e in later if e.action in ("rename", "link", "open", "mkdir")}
        names += [name for name in with_parents(deletion.path) if name in remade]
    if not (paths := _outermost(names)):
        return None
    if any(parent(path) in paths for path in crash.at_end.files):
        fix = (
            "A rename cannot replace a folder that has files. Give each checkpoint's folder a name "
            "of its own, and delete the old one only after the new one has been flushed."
        )
    else:
        fix = (
            f"Do not remove {named(paths)}. Replace it with one rename of the new, flushed file or "
            "link over that name, then fsync the directory. Make any backup with a hard link."
        )
    return Cause(
        CauseKind.REPLACES_IN_TWO_STEPS,
        paths,
        f"The old {is_or_are(paths)} deleted or moved away before the new one takes the name, so a "
        "crash in between leaves neither.",
        fix,
    )


def deleted_early(crash: CrashEvidence) -> Cause | None:
    if not (paths := _outermost([deletion.path for deletion in _harmful_deletions(crash)])):
        return None
    ready = "durable" if crash.power_cut else "complete"
    return Cause(
        CauseKind.DELETES_EARLY,
        paths,
        f"The old {is_or_are(paths)} deleted or moved away before the new checkpoint is {ready}.",
        "Delete the old checkpoint only after the new one and its directory have been flushed.",
    )


def rolled_back_by_a_name(crash: CrashEvidence) -> Cause | None:
    """Explain a rollback by a lost name, unless the file's data was never flushed either."""
    if crash.outcome.verdict is not Verdict.ROLLED_BACK:
        return None
    never = [path for path, file in crash.damaged_files.items() if file.flushed_by is None]
    around = {name for path in never for name in with_parents(path)}
    return _no_directory_flush(crash, [name for name in crash.lost_names if name not in around])


def lost_with_its_name(crash: CrashEvidence) -> Cause | None:
    state, names = crash.at_fault, list(crash.lost_names)
    if not crash.nothing_whole:
        return None
    if crash.unseen_data_may_be_lost:
        return None
    if crash.saves_known:
        # If a rename over an older file is undone, that file is still there to load.
        if not crash.damage.known:
            names = [name for name in names if not crash.is_replaced_by_every_save(name)]
        names = [name for name in names if crash.lost_names[name].save <= state.saves_acked]
    else:
        # With no acknowledgements to go by, blame only what is finished and will never be flushed.
        names = [name for name in names if not crash.will_be_flushed(parent(name))]
        if not crash.damage.known:
            # The setup may have made a file that the program only opens.
            names = [name for name in names if not crash.lost_names[name].by_open]
        if crash.damaged_files:
            return None
    return _no_directory_flush(crash, names)


def _no_directory_flush(crash: CrashEvidence, names: list[str]) -> Cause | None:
    if not names:
        return None
    renamed = [name for name in names if crash.lost_names[name].by_rename]
    change = "creation" if not renamed else "rename" if renamed == names else "creation or rename"
    folders = ["the directory" if parent(name) == "." else parent(name) for name in names]
    return Cause(
        CauseKind.NEVER_FLUSHES_DIRECTORY,
        tuple(names),
        f"There is no directory flush after the {change} of {named(names)}.",
        f"Open and fsync {named(folders)} before reporting success.",
    )


def replaced_too_soon(crash: CrashEvidence) -> Cause | None:
    """Blame a rename over a fixed name, made while other parts of the same save were missing."""
    state, save = crash.at_fault, crash.unfinished_save
    replaced = [
        path
        for path, saves in state.renamed_to.items()
        if save in saves
        and crash.is_replaced_by_every_save(path)
        and crash.is_present(path)
        and crash.may_be_read(path)
    ]
    if not replaced or not crash.nothing_whole:
        return None
    lost = [name for name, new in crash.lost_names.items() if new.save == save]
    missing = [*crash.damaged_files, *crash.names_to_come, *lost]
    first = replaced[-1]
    paths = tuple(
        p for p in dict.fromkeys(missing) if not within(first, p) and not within(p, first)
    )
    if not paths:
        return None
    rename = crash.last_call_on(first, "rename")
    if all(map(crash.is_replaced_by_every_save, paths)):
        return Cause(
            CauseKind.REPLACES_FILES_SEPARATELY,
            paths,
            f"{first} is replaced apart from {named(paths)}, so a crash leaves files of two steps.",
            "Give each step's files names of their own, and publish them all with one rename.",
            call=rename,
        )
    ready = "durable" if crash.power_cut else "complete"
    return Cause(
        CauseKind.MOVES_POINTER_EARLY,
        paths,
        f"{first} is renamed into place before {is_or_are(paths)} {ready}.",
        f"Replace {first} last, once every rank has flushed its files and their directory.",
        call=rename,
    )


def counted_on_early(crash: CrashEvidence) -> Cause | None:
    """Blame an audited program's unflushed rename or deletion, as its acknowledgements are unknown."""
    state = crash.at_fault
    if crash.saves_known or not crash.power_cut or crash.damaged_files:
        return None
    if crash.unseen_data_may_be_lost:
        return None
    changes = {
        deletion.path: "deletion"
        for deletion in state.unflushed_deletions
        if crash.damage.may_have_undone(deletion.position)
        and not crash.is_set_aside(deletion.path)
        and not crash.damage_may_explain_more_than(deletion)
    }
    changes |= {name: "rename" for name, new in crash.lost_names.items() if new.by_rename}
    if not changes:
        return None
    words = [f"{change} of {path}" for path, change in changes.items()]
    return Cause(
        CauseKind.COUNTS_ON_UNFLUSHED_NAME,
        tuple(changes),
        f"The {is_or_are(words)} counted on before the directory is flushed.",
        "Fsync the directory, and only then report success.",
    )
