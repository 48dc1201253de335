"""The mistakes that need a job or a fault of their own to show, and how to search a saver for each."""

import tempfile
from dataclasses import replace
from typing import NamedTuple

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.table import ENGINES
from durabench.records.sizes import KIB
from durabench.records.verdicts import EngineName, Fault
from durabench.report.analysis.cause_kinds import CauseKind
from durabench.strategies.user import class_spec
from durabench.subjects.failed_load import FailedLoad
from durabench.subjects.first_save import FirstSave
from durabench.subjects.named_faults import subject_under
from durabench.subjects.script import Save, Script
from durabench.subjects.starting_job import StartingJob
from durabench.subjects.strategy import StrategySubject
from tests.report.analysis import job_savers as savers
from tests.report.canned import loaded
from tests.support.searches import directory, found_by, planned

BANK = bank_spec("mixed", 16 * KIB)
JOBS = {
    "": lambda spec: StrategySubject(spec, BANK, script=Script((Save(1),), goes_on=True)),
    "while loading": lambda spec: FailedLoad(spec, BANK, 1),
    "in the first save": lambda spec: FirstSave(spec, BANK),
    "with loaded tensors": lambda spec: StrategySubject(
        spec, BANK, script=Script((Save(0),), loaded=True)
    ),
    "in a restart": lambda spec: StartingJob(spec, BANK, 1),
}


def searched(saver, fault, folder, scenario="", engine=EngineName.LIVE):
    """Return the cell of one search, which goes no further than its bound or its first failure."""
    subject = subject_under(fault, JOBS[scenario](class_spec(saver.__name__, saver)))
    storage, budget = directory(folder), Budget(optional_s=0, fail_fast=True)
    search = replace(planned(ENGINES[engine], subject, fault, storage, budget), scenario=scenario)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        found = found_by(search, recordings=folder / name)
        (cell,) = loaded(folder / name, [storage.target, *found], wanted=[]).safety.cells
    return cell


class JobRepair(NamedTuple):
    """A saver with one mistake, words that the report must print for it, and the mended saver."""

    kind: CauseKind
    fault: Fault
    before: type
    after: type
    words: str
    scenario: str = ""


JOB_REPAIRS = [
    JobRepair(
        *(CauseKind.NOT_RESET_AFTER_ERROR, Fault.IO_ERROR),
        *(savers.StaysBusy, savers.ResetsItsFlag, "spoilt the later save of step 2"),
    ),
    JobRepair(
        *(CauseKind.HIDES_ERROR_IN_LOAD, Fault.IO_ERROR),
        *(savers.StartsAfreshOnAnyError, savers.Plain, "self.path.read_bytes()", "while loading"),
    ),
    JobRepair(
        *(CauseKind.WRITES_IN_LOAD, Fault.KILL, savers.RewritesInLoad, savers.RenamesInLoad),
        *("`shutil.copyfile(spare, self.path)`", "in a restart"),
    ),
    JobRepair(
        *(CauseKind.EXPOSES_INCOMPLETE_FILE, Fault.KILL, savers.WritesItsSettingsInPlace),
        *(savers.PublishesItsSettings, "settings is left incomplete", "in the first save"),
    ),
    JobRepair(
        *(CauseKind.DELETES_NEEDED_FILE, Fault.NONE),
        *(savers.PrunesItsBase, savers.KeepsItsBase, "deleted base, which load still needs"),
    ),
    JobRepair(
        *(CauseKind.TRUNCATES_MAPPED_FILE, Fault.NONE, savers.OverwritesWhatItMaps),
        *(savers.ReplacesWhatItMaps, "truncated model.pt", "with loaded tensors"),
    ),
    JobRepair(
        *(CauseKind.PREFERS_HIGHEST_STEP, Fault.STALE),
        *(savers.KeepsHighestSteps, savers.FollowsAPointer, "`old.unlink()`"),
    ),
    JobRepair(
        *(CauseKind.ORDERS_BY_TIME, Fault.CLOCK),
        *(savers.KeepsLatestTimes, savers.KeepsHighestSteps, "newest checkpoint by a time"),
    ),
    JobRepair(
        *(CauseKind.LETS_SAVES_OVERLAP, Fault.OVERLAP),
        *(savers.StartsAThreadForEachSave, savers.WaitsForTheLastSave, "writes to model.tmp"),
    ),
    JobRepair(
        *(CauseKind.TRUSTS_DAMAGED_DATA, Fault.BIT_ROT),
        *(savers.Plain, savers.ChecksItsFile, "Store a checksum"),
    ),
    JobRepair(
        *(CauseKind.HIDES_DAMAGE, Fault.BIT_ROT),
        *(savers.StartsAfreshOnDamage, savers.ChecksItsFile, "Never return None"),
    ),
]
