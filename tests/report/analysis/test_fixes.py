"""Each printed fix is applied to a saver that gets it, and the same search must then find no loss."""

import os
import tempfile
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.table import ENGINES
from durabench.records.sizes import KIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.report.analysis.cause_kinds import CauseKind
from durabench.report.analysis.causes import likely_cause
from durabench.report.analysis.failures import chief_failures
from durabench.storage.filesystems import FilesystemSpec, parse_filesystem
from durabench.storage.image import Image
from durabench.storage.mounts.served import Served
from durabench.strategies.user import class_spec
from durabench.subjects.program import Program
from durabench.subjects.strategy import StrategySubject
from tests.engines.block.subjects import require
from tests.report.analysis import savers
from tests.report.analysis.job_repairs import JOB_REPAIRS
from tests.report.analysis.mount_repairs import MOUNT_REPAIRS, WITHOUT_A_REAL_MOUNT
from tests.report.canned import loaded
from tests.support import buggy, mended
from tests.support.libraries import library
from tests.support.searches import directory, found_by, outcomes, planned, trials, verdict
from tests.support.served import require_service

BANK = bank_spec("mixed", 16 * KIB)
#: The states that a pass needs, and after a failure no more.
REQUIRED_STATES = Budget(optional_s=0)
CONTROL, IO_ERRORS = (Fault.NONE, EngineName.LIVE), (Fault.IO_ERROR, EngineName.LIVE)
KILLS, LIVE_KILLS = (Fault.KILL, EngineName.MODEL), (Fault.KILL, EngineName.LIVE)
CUTS, REAL_CUTS = (Fault.POWER_CUT, EngineName.MODEL), (Fault.POWER_CUT, EngineName.BLOCK)


class Repair(NamedTuple):
    """A saver with one mistake, the words that the report must print for it, and the mended saver."""

    kind: CauseKind
    search: tuple[Fault, EngineName]
    before: type
    explanation: str
    fix: str
    after: type


REPAIRS = [
    Repair(
        *(CauseKind.CHANGES_VALUES, CONTROL, buggy.WritesWhenAwaited),
        *("takes no snapshot", "Copy the tensors before save returns", mended.CopiesFirst),
    ),
    Repair(
        *(CauseKind.SORTS_AS_TEXT, CONTROL, buggy.SortsAsText),
        *("step-9.pt was taken for newer than step-11.pt", "pad them", mended.PadsSteps),
    ),
    Repair(
        *(CauseKind.HIDES_ERROR, IO_ERRORS, buggy.IgnoresShortWrites),
        *("hid the error", "Check the count that each write returns", mended.ChecksWriteCounts),
    ),
    Repair(
        *(CauseKind.HIDES_ERROR, IO_ERRORS, buggy.RetriesFsync),
        *("hid the error", "Do not retry an fsync", buggy.Sound),
    ),
    Repair(
        *(CauseKind.TRIPS_OVER_LEFTOVERS, KILLS, buggy.TripsOverLeftovers),
        *("such as staging.", "Remove or reuse leftovers", mended.RemovesLeftovers),
    ),
    *(
        Repair(
            *(CauseKind.COPIES_INTO_PLACE, search, buggy.StagesElsewhere),
            *("from another filesystem", "in the checkpoint's own directory", mended.StagesBeside),
        )
        for search in (LIVE_KILLS, CUTS)
    ),
    Repair(
        *(CauseKind.OVERWRITES_IN_PLACE, CUTS, buggy.Overwrites),
        *("only copy of model.pt is", "Write a temporary file in the same", buggy.Sound),
    ),
    Repair(
        *(CauseKind.WRITES_AFTER_FLUSH, CUTS, buggy.FsyncsItsBuffer),
        *("latest.tmp is fsynced before", "Call flush() on the file", mended.EmptiesItsBuffer),
    ),
    *(
        Repair(
            *(CauseKind.RENAMES_BEFORE_FLUSH, search, buggy.LeavesOneShardUnflushed),
            *(
                "step-00001/01 is renamed",
                "Fsync each file before the rename",
                mended.FlushesEveryShard,
            ),
        )
        for search in (CUTS, REAL_CUTS)
    ),
    Repair(
        *(CauseKind.NEVER_FLUSHES_FILE, CUTS, buggy.NeverFlushesItsFile),
        *("no flush of 00001.pt", "Fsync each file", mended.FlushesItsFile),
    ),
    Repair(
        *(CauseKind.DELETES_EARLY, CUTS, buggy.DeletesTheOldStepFirst),
        *(".pt is deleted", "Delete the old checkpoint only after", mended.DeletesLast),
    ),
    Repair(
        *(CauseKind.NEVER_FLUSHES_DIRECTORY, CUTS, buggy.NeverFlushesItsRename),
        *("the rename of model.pt", "Open and fsync the directory", mended.FlushesItsRename),
    ),
    Repair(
        *(CauseKind.MOVES_POINTER_EARLY, CUTS, buggy.PointsAtAnUnflushedName),
        *("latest is renamed into place before", "Replace latest last", mended.MovesItsPointerLast),
    ),
    Repair(
        *(CauseKind.REPLACES_FILES_SEPARATELY, KILLS, buggy.ReplacesHalvesSeparately),
        *("apart from half-1.pt", "publish them all with one", mended.PublishesHalvesTogether),
    ),
    Repair(
        *(CauseKind.EXPOSES_INCOMPLETE_FILE, KILLS, buggy.ResumesFromNewestFolder),
        *("although it is incomplete", "rename when whole", mended.RenamesItsFolderWhenWhole),
    ),
    Repair(
        *(CauseKind.REPLACES_IN_TWO_STEPS, KILLS, savers.Relinks),
        *("old latest is deleted", "Replace it with one rename", savers.RenamesItsLink),
    ),
    Repair(
        *(CauseKind.REPLACES_IN_TWO_STEPS, KILLS, savers.MovesToABackup),
        *("old model.pt is deleted", "backup with a hard link", savers.LinksItsBackup),
    ),
    Repair(
        *(CauseKind.REPLACES_IN_TWO_STEPS, KILLS, savers.SwapsFolders),
        *("old newest is deleted", "folder a name of its own", mended.RenamesItsFolderWhenWhole),
    ),
    Repair(
        *(CauseKind.COPIES_INSTEAD_OF_RENAMING, KILLS, savers.CopiesFromBeside),
        *("model.pt is overwritten", "rename it into place instead of copying", buggy.Sound),
    ),
    Repair(
        *(CauseKind.LOADS_TEMPORARY_FILE, KILLS, savers.LoadsItsTemporaryFile),
        *("file 00001.tmp.pt is incomplete", "does not match", savers.HidesItsTemporaryFile),
    ),
    Repair(
        *(CauseKind.RENAMES_BEFORE_FLUSH, CUTS, savers.LogsAfterAnUnflushedRename),
        *("model.pt is renamed", "Fsync each file before the rename", savers.LogsAfterASafeSave),
    ),
]
#: Most mistakes show in one save. These show only in how several saves name their files.
STEPS = {
    CauseKind.SORTS_AS_TEXT: 11,
    CauseKind.COPIES_INTO_PLACE: 2,
    CauseKind.MOVES_POINTER_EARLY: 2,
    CauseKind.REPLACES_FILES_SEPARATELY: 2,
    CauseKind.EXPOSES_INCOMPLETE_FILE: 2,
}
#: The fix for each of these is to something other than a class, so each has a test of its own below.
OTHER_KINDS = {CauseKind.FLUSHES_DISABLED, CauseKind.NO_JOURNAL, CauseKind.COUNTS_ON_UNFLUSHED_NAME}
#: This is fixed in a whole script. tests/subjects/test_training.py tries one with and without the fix.
OF_SCRIPTS = {CauseKind.RESUMES_WRONGLY}


@pytest.fixture(autouse=True)
def _other_filesystem(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        monkeypatch.setenv("OTHER_FILESYSTEM", other)
        yield


def subject_of(saver, steps=1):
    return StrategySubject(class_spec(saver.__name__, saver), BANK, steps)


def image(folder, filesystem, **facts):
    require()
    made = Image.on(directory(folder), filesystem)
    return replace(made, target=made.target.model_copy(update=facts))


def searched(subject, search, folder, storage=None, budget=REQUIRED_STATES):
    """Return a search's records, and the failure that the report shows for them, if there is one."""
    fault, engine = search
    if storage is None and engine is EngineName.BLOCK:
        storage = image(folder, parse_filesystem("ext4"))
    storage = storage or directory(folder)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        kept = folder / name
        found = found_by(planned(ENGINES[engine], subject, fault, storage, budget), recordings=kept)
        (cell,) = loaded(kept, [storage.target, *found]).safety.cells
    return found, next(iter(chief_failures(cell)), None)


def assert_passes(*arguments):
    found, _ = searched(*arguments)
    assert verdict(found) is Verdict.INTACT
    assert all(trial.required_tried == trial.required_total for trial in trials(found))


def causes_of_each_state(found):
    events = {trial.id: trial.events for trial in trials(found)}
    failed = [outcome for outcome in outcomes(found) if outcome.verdict.unsafe]
    return [(outcome, likely_cause(outcome, events[outcome.trial])) for outcome in failed]


def test_every_kind_of_cause_has_its_fix_tried():
    repaired = {repair.kind for repair in (*REPAIRS, *JOB_REPAIRS, *MOUNT_REPAIRS)}
    assert repaired | OTHER_KINDS | OF_SCRIPTS | WITHOUT_A_REAL_MOUNT == set(CauseKind)


def repair_case(repair):
    """CI tries the first repair of each kind of cause, and the long suite tries the others."""
    first = next(other for other in REPAIRS if other.kind is repair.kind)
    marks = () if repair is first else pytest.mark.long
    return pytest.param(repair, id=f"{repair.before.__name__}-{repair.search[1]}", marks=marks)


@pytest.mark.parametrize("repair", [repair_case(repair) for repair in REPAIRS])
def test_the_printed_fix_mends_the_saver(repair, tmp_path):
    steps = STEPS.get(repair.kind, 1)
    _, failure = searched(subject_of(repair.before, steps), repair.search, tmp_path)
    assert failure.cause.kind is repair.kind
    assert repair.explanation in failure.cause.explanation
    assert repair.fix in failure.cause.fix
    assert savers.SIDE_FILE not in failure.cause.paths
    assert_passes(subject_of(repair.after, steps), repair.search, tmp_path)


@pytest.mark.parametrize(
    "repair",
    [
        pytest.param(
            r, id=f"{r.kind.name}-{r.before.saver.__name__}", marks=[pytest.mark.long] * r.long
        )
        for r in MOUNT_REPAIRS
    ],
)
def test_the_printed_fix_mends_the_saver_or_its_mount(repair, tmp_path):
    def search_of(trial):
        mount = Served.on(directory(tmp_path), require_service(trial.mount)).probed([repair.fault])
        subject = StrategySubject(
            class_spec("saver", trial.saver), BANK, 1, timeout_s=repair.timeout_s
        )
        return subject, (repair.fault, EngineName.MOUNT), tmp_path, mount

    _, failure = searched(*search_of(repair.before))
    assert (failure.cause.kind, failure.cause.at_fault) == (repair.kind, repair.at_fault)
    assert repair.fix in failure.cause.fix
    assert (
        "directory" not in failure.cause.fix or repair.kind is CauseKind.SERVER_LOSES_FLUSHED_DATA
    )
    assert_passes(*search_of(repair.after))


def test_mounting_with_barriers_mends_a_mount_without_them(tmp_path):
    subject = subject_of(buggy.Sound)
    without = image(tmp_path, parse_filesystem("ext4:barrier=0"))
    _, failure = searched(subject, REAL_CUTS, tmp_path, without)
    assert failure.cause.kind is CauseKind.FLUSHES_DISABLED
    assert failure.cause.fix == "Mount it without barrier=0."
    assert_passes(subject, REAL_CUTS, tmp_path)


@pytest.mark.long
def test_a_name_for_each_step_mends_a_filesystem_without_a_journal(tmp_path):
    """The other fix that is printed, a journal, is the pass at the end of the test above."""
    bare = image(
        tmp_path, FilesystemSpec("ext4", features=(("has_journal", False),)), journal=False
    )
    _, failure = searched(subject_of(buggy.Sound, steps=2), REAL_CUTS, tmp_path, bare)
    assert failure.cause.kind is CauseKind.NO_JOURNAL
    assert "give each checkpoint a name of its own" in failure.cause.fix
    assert_passes(subject_of(mended.NamesEachStep), REAL_CUTS, tmp_path, bare)


def program(folder, setup, run, check):
    (folder / "workspace").mkdir(exist_ok=True)
    return Program(setup, run, check, folder / "workspace", limit_s=60)


def test_reporting_after_the_flush_mends_a_program_that_reports_before_it(tmp_path):
    def replacing(ending):
        return program(
            tmp_path,
            "echo old > {dir}/f",
            "echo new > {dir}/t && sync {dir}/t && mv {dir}/t {dir}/f && " + ending,
            "grep -qx new {dir}/f || { ! grep -q saved {output} && grep -qx old {dir}/f; }",
        )

    _, failure = searched(replacing("echo saved && sync {dir}"), CUTS, tmp_path)
    assert failure.cause.kind is CauseKind.COUNTS_ON_UNFLUSHED_NAME
    assert failure.cause.fix == "Fsync the directory, and only then report success."
    assert_passes(replacing("sync {dir} && echo saved"), CUTS, tmp_path)


@pytest.mark.parametrize(
    "search", [pytest.param(CUTS, marks=pytest.mark.long), REAL_CUTS], ids=["model", "block"]
)
def test_an_audit_blames_the_file_that_its_check_reads(search, tmp_path):
    """Lightning saves in this way: a log, a file for the step, and then ``last.ckpt`` in place."""

    def saving(write_last):
        run = "for n in 4 6; do echo $n >> {dir}/log; echo whole > {dir}/step=$n.ckpt; %s; done"
        setup, check = "echo whole > {dir}/last.ckpt", "grep -qx whole {dir}/last.ckpt"
        return program(tmp_path, setup, run % write_last, check)

    in_place = saving("echo whole > {dir}/last.ckpt")
    _, failure = searched(in_place, search, tmp_path, budget=Budget(states=12))
    assert failure.cause.kind is CauseKind.OVERWRITES_IN_PLACE
    assert failure.cause.paths == ("last.ckpt",)
    renamed = "echo whole > {dir}/t; sync {dir}/t; mv {dir}/t {dir}/last.ckpt; sync {dir}"
    assert_passes(saving(renamed), search, tmp_path)


@pytest.mark.parametrize("search", [CUTS, REAL_CUTS], ids=["model", "block"])
def test_an_audit_blames_a_log_only_if_its_check_reads_the_log(search, tmp_path):
    def cause(wanted):
        saving = program(
            tmp_path,
            "echo old > {dir}/f; echo old > {dir}/log",
            "echo new > {dir}/t; sync {dir}/t; echo new >> {dir}/log; mv {dir}/t {dir}/f; echo saved",
            "! grep -q saved {output} || grep -qx new {dir}/" + wanted,
        )
        return searched(saving, search, tmp_path, budget=Budget(states=20))[1].cause

    found = cause("f")
    assert (found.kind, found.paths) == (CauseKind.NEVER_FLUSHES_DIRECTORY, ("f",))
    assert "log" in cause("log").paths


@pytest.mark.parametrize("search", [CUTS, REAL_CUTS], ids=["model", "block"])
def test_a_synchronous_write_counts_as_a_flush(search, tmp_path):
    def kind(flags):
        class NeverFlushesItsRename(buggy.Sound):
            def save(self, state, step):
                descriptor = os.open(self.directory / "staged", os.O_WRONLY | os.O_CREAT | flags)
                with open(descriptor, "wb") as file:
                    torch.save(state, file)
                os.replace(self.directory / "staged", self.path)

        return searched(subject_of(NeverFlushesItsRename), search, tmp_path)[1].cause.kind

    assert kind(os.O_DSYNC) is CauseKind.NEVER_FLUSHES_DIRECTORY
    assert kind(0) in (CauseKind.RENAMES_BEFORE_FLUSH, CauseKind.NEVER_FLUSHES_FILE)


class LeavesTwoShardsUnflushed(buggy.LeavesOneShardUnflushed):
    UNFLUSHED = ("00", "02")


def test_a_cause_names_only_the_files_that_its_own_state_damaged(tmp_path):
    found, _ = searched(subject_of(LeavesTwoShardsUnflushed), CUTS, tmp_path, budget=Budget(16))
    named = [(outcome, cause.paths) for outcome, cause in causes_of_each_state(found) if cause]
    assert {len(paths) for _, paths in named} == {1, 2}
    for outcome, paths in named:
        assert all(path in outcome.point for path in paths), (outcome.point, paths)


@pytest.mark.parametrize("search", [CUTS, REAL_CUTS], ids=["model", "block"])
def test_dcp_is_told_to_flush_its_metadata(search, tmp_path):
    """The tests of the library's adapter apply this fix to torch's writer."""
    _, failure = searched(StrategySubject(library("dcp+steps"), BANK, 2), search, tmp_path)
    assert failure.outcome.verdict is Verdict.LOST
    assert failure.cause.kind is CauseKind.WRITES_AFTER_FLUSH
    assert "/.metadata.tmp is fsynced before all its data is written" in failure.cause.explanation
