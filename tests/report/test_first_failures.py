"""How a search that stopped at its first failure is reported and compared."""

import pytest

from durabench.records.schema import Trial
from durabench.report.analysis.verdict_changes import Direction, verdict_changes
from durabench.report.render.terminal import summary
from tests.report.canned import DISK, crashed, loaded, printed, timings


def result(folder, verdict, stopped):
    records = [
        r.model_copy(update={"ends_at_failure": stopped}) if isinstance(r, Trial) else r
        for r in crashed("x", power_cut=verdict)
    ]
    return loaded(folder, [DISK, *timings("x", 1), *records])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (("lost", False), ("rolled-back", False), Direction.BETTER),
        (("lost", False), ("rolled-back", True), Direction.NOT_COMPARABLE),
        (("lost", True), ("rolled-back", False), Direction.BETTER),
        (("lost", True), ("intact", True), Direction.BETTER),
        (("rolled-back", False), ("lost", True), Direction.WORSE),
        (("rolled-back", True), ("lost", False), Direction.NOT_COMPARABLE),
        (("rolled-back", True), ("rolled-back", True), Direction.SAME),
        (("intact", True), ("rolled-back", True), Direction.WORSE),
    ],
)
def test_a_first_failure_says_nothing_about_a_worse_one(tmp_path, old, new, expected):
    old, new = result(tmp_path, *old).safety, result(tmp_path, *new).safety
    changes = verdict_changes(old, DISK.name, new, DISK.name)
    assert [c.direction for c in changes if c.new.fault == "power-cut"] == [expected]


@pytest.mark.parametrize(
    ("verdict", "stopped", "said"),
    [("rolled-back", True, True), ("rolled-back", False, False), ("intact", True, False)],
)
def test_a_report_says_that_a_verdict_may_not_be_the_worst(tmp_path, verdict, stopped, said):
    text = printed(summary(result(tmp_path, verdict, stopped)), width=400)
    assert ("The worst that can happen to x" in text) == said
