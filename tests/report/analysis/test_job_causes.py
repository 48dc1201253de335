"""A failure after an error, in a scenario or under a named fault gets its own cause, whose fix works."""

import pytest

from durabench.records.cells import Level
from durabench.report.analysis.failures import chief_failures
from durabench.report.sections.failures import failure_facts
from tests.report.analysis.job_repairs import JOB_REPAIRS, searched

EVERY_REPAIR = pytest.mark.parametrize("repair", JOB_REPAIRS, ids=lambda r: r.before.__name__)


@EVERY_REPAIR
def test_the_cause_is_the_savers_mistake(repair, tmp_path):
    (failure,) = chief_failures(searched(repair.before, repair.fault, tmp_path, repair.scenario))
    facts = dict(failure_facts(failure))
    assert failure.cause, facts
    assert failure.cause.kind is repair.kind, facts
    assert repair.words in " ".join(facts.values())
    assert facts.get("Scenario", "") == repair.scenario


@pytest.mark.long
@EVERY_REPAIR
def test_the_printed_fix_mends_the_saver(repair, tmp_path):
    assert searched(repair.after, repair.fault, tmp_path, repair.scenario).level is Level.SAFE
