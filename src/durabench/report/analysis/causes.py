"""Finds the likely cause of an unsafe crash state, and its fix, from the calls that the writer made.

Each rule recognises one well-known mistake. It applies only if the trial's events show that mistake on a
file which this crash state can have lost or damaged. When mistakes on several files fit, the cause names
them all. When none fits, the report gives no cause, since a wrong guess would send the user the wrong way.
"""

import re
from collections.abc import Sequence
from functools import partial

from durabench.records.schema import Event, Outcome, Target
from durabench.records.targets import option_without_flushes
from durabench.records.verdicts import NAMED_FAULTS, EngineName, Fault, Reason, Verdict
from durabench.report.analysis import data_causes, job_causes, mount_causes, name_causes
from durabench.report.analysis.cause_kinds import Cause, CauseKind, Party
from durabench.report.analysis.crash_evidence import CrashEvidence
from durabench.report.analysis.event_index import EventIndex
from durabench.report.analysis.file_roles import NOTHING_WHOLE, FileRoles, file_roles
from durabench.report.analysis.named_causes import named_cause
from durabench.report.analysis.unflushed import unflushed_after

_DIGITS = re.compile(r"[0-9]+")
#: A longer list of mistakes would be no help in finding the one that matters.
_MOST_MISTAKES_NAMED = 3
_RESUMES_WRONGLY = Cause(
    CauseKind.RESUMES_WRONGLY,
    (),
    "The script goes wrong in this way even when it is stopped between saves, with every file whole.",
    "Load the newest checkpoint at the start. Save and restore all that training depends on: the "
    "optimizer, the scheduler, every random generator and the place in the data. If it also saves "
    "files that it never resumes from, name the others with --checkpoints.",
)


def likely_cause(
    outcome: Outcome,
    events: Sequence[Event],
    target: Target | None = None,
    others: Sequence[Outcome] = (),
    roles: FileRoles | None = None,
    survived_kills: bool = False,
) -> Cause | None:
    """Return the mistake that explains a crash state, or all those that may.

    ``events`` are the whole trial's, and ``others`` are the trial's other crash states. ``roles``
    is what the whole search shows about the files. Without it, only this trial's states are used.
    ``survived_kills`` says that the same code passed a search of kills on the same target.
    """
    if not outcome.verdict.unsafe:
        return None
    if outcome.reason is Reason.RESUMES_WRONGLY:
        return _RESUMES_WRONGLY
    target = target or Target(name="", filesystem=outcome.filesystem)
    local_rules = partial(_local_cause, events=events, target=target, others=others, roles=roles)
    if not target.mount:
        return local_rules(outcome)
    if mount_causes.applies(outcome, target.mount):
        cause = mount_causes.cause_on_a_mount(
            outcome, events, target.mount, local_rules, survived_kills
        )
    else:
        cause = local_rules(outcome)
    return mount_causes.with_fix_for_a_mount(cause, target.mount) if cause else None


def _local_cause(
    outcome: Outcome,
    events: Sequence[Event],
    target: Target,
    others: Sequence[Outcome],
    roles: FileRoles | None,
) -> Cause | None:
    """Apply the rules for storage that keeps what a local disk does."""
    if outcome.fault is Fault.NONE:
        return (
            _changed_values(outcome)
            or _sorted_as_text(outcome, events)
            or job_causes.deleted_while_needed(outcome, events)
            or job_causes.truncated_while_mapped(outcome, events)
        )
    if outcome.fault in NAMED_FAULTS:
        if outcome.reason is Reason.WRITER_FAILED:
            return None
        # The states among stale steps are kills, so they may also show any mistake that a kill does.
        as_a_kill = outcome.fault is Fault.STALE and outcome.verdict in NOTHING_WHOLE
        if (cause := named_cause(outcome, events)) or not as_a_kill:
            return cause
    if job_causes.struck_the_load(outcome, events):
        return job_causes.error_in_load(outcome, events)
    if outcome.reason is Reason.HID_ERROR:
        return job_causes.hidden_error(outcome, events)
    if outcome.reason is Reason.CUT_AFTER_ERROR:
        return job_causes.counted_on_failed_save(outcome, events)
    if cause := job_causes.after_failed_save(outcome, events):
        return cause
    roles = roles or file_roles([(events, others)])
    cause = _cause_in_the_files(outcome, events, target, others, roles)
    before = events[: EventIndex(events).events_before(outcome)]
    return job_causes.blamed_on_load(cause, before) if cause else None


def _cause_in_the_files(
    outcome: Outcome,
    events: Sequence[Event],
    target: Target,
    others: Sequence[Outcome],
    roles: FileRoles,
) -> Cause | None:
    crash = CrashEvidence(outcome, events, target, others, roles)
    if outcome.reason is Reason.UNMOUNTABLE:
        return _flushes_disabled(crash)  # No order of calls can keep a filesystem from mounting.
    if outcome.verdict is Verdict.STUCK:
        # Any reason means that the writer stopped for something other than the files it found.
        if outcome.reason:
            return None
        return name_causes.leftovers(crash) or data_causes.torn_at_the_start(crash)
    causes: list[Cause] = []
    while cause := _first_that_fits(crash):
        named = frozenset(path for earlier in causes for path in earlier.paths)
        if cause.paths and named.issuperset(cause.paths):
            break
        causes.append(cause)
        if len(causes) > _MOST_MISTAKES_NAMED:
            return None
        if not cause.paths or _is_singled_out(cause, crash):
            break
        # The loader may never read those files, so see whether the state is explained without them.
        crash = CrashEvidence(outcome, events, target, others, roles, named.union(cause.paths))
    return _all_of(causes)


def _is_singled_out(cause: Cause, crash: CrashEvidence) -> bool:
    """Return whether an audit's evidence points to this mistake rather than to any other that fits."""
    if crash.saves_known:
        return False
    if cause.kind in (CauseKind.DELETES_EARLY, CauseKind.REPLACES_IN_TWO_STEPS):
        return crash.failed_before_any_damage
    # A file that a program publishes by a rename is one that it means to keep. The rest may be logs.
    return cause.kind is CauseKind.RENAMES_BEFORE_FLUSH or crash.culprit in cause.paths


def _all_of(causes: list[Cause]) -> Cause | None:
    if len(causes) <= 1:
        return next(iter(causes), None)
    return Cause(
        causes[0].kind,
        tuple(dict.fromkeys(path for cause in causes for path in cause.paths)),
        " ".join(["More than one mistake fits.", *(cause.explanation for cause in causes)]),
        " ".join(dict.fromkeys(cause.fix for cause in causes)),
        tuple(cause.kind for cause in causes[1:]),
        causes[0].call,
        tuple(dict.fromkeys(party for cause in causes for party in cause.at_fault)),
    )


def _first_that_fits(crash: CrashEvidence) -> Cause | None:
    rules = (
        name_causes.rolled_back_by_a_name,
        data_causes.caught_while_overwriting,
        data_causes.written_after_flush,
        data_causes.renamed_before_flush,
        data_causes.overwritten_and_unflushed,
        data_causes.never_flushed,
        name_causes.replaced_in_two_steps,
        name_causes.deleted_early,
        name_causes.lost_with_its_name,
        # On a mount that drops flushes any file may be incomplete, so this goes before the later rules.
        _flushes_disabled,
        _no_journal,
        name_causes.replaced_too_soon,
        data_causes.left_incomplete,
        name_causes.counted_on_early,
        data_causes.loaded_while_temporary,
    )
    return next(filter(None, (rule(crash) for rule in rules)), None)


def _changed_values(outcome: Outcome) -> Cause | None:
    if outcome.verdict is not Verdict.CORRUPT or outcome.reason is not Reason.WRONG_VALUES:
        return None
    # A missing snapshot shows in ordinary saves. Values that only a scenario changes have another cause.
    if outcome.scenario:
        return None
    return Cause(
        CauseKind.CHANGES_VALUES,
        (),
        "Values came back changed with no fault, as when a background save takes no snapshot.",
        "Copy the tensors before save returns, and write and read the copy bit for bit.",
    )


def _sorted_as_text(outcome: Outcome, events: Sequence[Event]) -> Cause | None:
    """Look for two names of one pattern, of which the older step's sorts last."""
    if outcome.verdict is not Verdict.ROLLED_BACK:
        return None
    end = unflushed_after(events)

    def names_from(step: int | None) -> list[str]:
        return [path for path, file in end.files.items() if end.steps.get(file.made_by, -1) == step]

    acked_names = {_DIGITS.sub("0", path): path for path in names_from(outcome.acked_step)}
    for old in names_from(outcome.loaded_step):
        if (new := acked_names.get(_DIGITS.sub("0", old))) and old > new:
            return Cause(
                CauseKind.SORTS_AS_TEXT,
                (new,),
                f"{old} was taken for newer than {new}, as when names sort as text.",
                "Compare steps as numbers, or pad them with zeros.",
            )
    return None


def _flushes_disabled(crash: CrashEvidence) -> Cause | None:
    option = option_without_flushes(crash.outcome.filesystem, crash.target.mount_options)
    # The model takes no notice of mount options, so they cannot explain what it finds.
    if not (option and crash.power_cut) or crash.outcome.engine is EngineName.MODEL:
        return None
    return Cause(
        CauseKind.FLUSHES_DISABLED,
        (),
        f"The filesystem is mounted with {option}, so fsync does not empty the drive's cache.",
        f"Mount it without {option}.",
        at_fault=(Party.MOUNT,),
    )


def _no_journal(crash: CrashEvidence) -> Cause | None:
    if not (crash.on_image_without_journal and crash.nothing_whole):
        return None
    paths = tuple(
        name
        for name, new in crash.lost_names.items()
        if new.by_rename
        and (crash.is_replaced_by_every_save(name) or not crash.saves_known)
        and not crash.is_backup(name)
    )
    if not paths:
        return None
    return Cause(
        CauseKind.NO_JOURNAL,
        paths,
        f"The filesystem has no journal, so a cut during the rename over {data_causes.named(paths)} "
        "can lose both the old file and the new.",
        "Use a filesystem with a journal, or give each checkpoint a name of its own, "
        "as marker+fsync+dirsync does.",
        at_fault=(Party.MOUNT,),
    )
