"""A scenario or a named fault counts as fully as any other search, and its gaps can be settled."""

import pytest

from durabench.records.cells import Level, Row
from durabench.records.schema import Wanted
from durabench.records.sizes import MIB
from durabench.records.verdicts import NAMED_FAULTS
from durabench.report.analysis.checks import check
from durabench.report.analysis.comparison import compare
from durabench.report.analysis.recommendations import recommend
from durabench.report.load.results import load_results
from tests.report.canned import DISK, bounded, crashed, image, loaded, search, timings, write

LARGE = {"scenario": "in a large save", "size_bytes": 64 * MIB}
ORDINARY = [DISK, *bounded("s", "kill", ["intact"] * 3)]
SCENARIOS = {
    "finished": (bounded("s", "kill", ["intact"] * 2, **LARGE), Level.SAFE),
    "short of its bound": (bounded("s", "kill", ["intact"], bound=2, **LARGE), Level.UNKNOWN),
    "no state tried": (bounded("s", "kill", [], bound=2, **LARGE), Level.UNKNOWN),
    "skipped": (bounded("s", "kill", ["untested"], **LARGE, trial="")[:1], Level.UNKNOWN),
    "failed": (bounded("s", "kill", ["lost"], **LARGE), Level.UNSAFE),
}


@pytest.mark.parametrize(("records", "level"), SCENARIOS.values(), ids=SCENARIOS)
def test_a_pass_needs_every_scenario(tmp_path, records, level):
    safety = loaded(tmp_path, [*ORDINARY, *records], wanted=[]).safety
    assert safety.level is level
    for gap in safety.cells[0].gaps:
        assert "in a large save" in gap.message
        assert "--fault kill --size 4MiB" in gap.command


def test_only_a_run_that_knows_scenarios_settles_one(tmp_path):
    def level_after(later):
        doubtful = [*ORDINARY, *SCENARIOS["skipped"][0]]
        runs = enumerate([doubtful, later])
        paths = [write(tmp_path / f"{n}.jsonl", records, wanted=[]) for n, records in runs]
        return load_results(paths).safety.level

    assert level_after(ORDINARY) is Level.SAFE
    assert level_after([DISK, *search("s", "kill", ["intact"] * 3)]) is Level.UNKNOWN


@pytest.mark.parametrize(("engine", "level"), [("live", Level.SAFE), ("model", Level.UNKNOWN)])
def test_a_scenario_needs_its_own_evidence_about_a_network_mount(tmp_path, engine, level):
    remote = DISK.model_copy(update={"filesystem": "nfs4"})
    records = bounded("s", "kill", ["intact"], target=remote)
    records += bounded("s", "kill", ["intact"], engine=engine, target=remote, **LARGE)
    assert loaded(tmp_path, [remote, *records], wanted=[]).safety.level is level


@pytest.mark.parametrize("fault", NAMED_FAULTS)
@pytest.mark.parametrize(
    ("verdict", "level"),
    [
        (None, Level.SAFE),
        ("intact", Level.SAFE),
        ("untested", Level.UNKNOWN),
        ("lost", Level.UNSAFE),
    ],
)
def test_a_named_fault_counts_only_if_it_was_asked_for(tmp_path, fault, verdict, level):
    records = [DISK, *timings("s", 1.0), *crashed("s")]
    records += bounded("s", fault, [verdict]) if verdict else []
    results = loaded(tmp_path, records, wanted=[])
    assert results.safety.level is level
    assert bool(recommend(results)[0].recommended) == (level is Level.SAFE)
    assert all(f"--fault {fault} " in gap.command for c in results.safety.cells for gap in c.gaps)


def test_a_named_fault_that_never_ran_is_unknown_and_one_that_failed_counts_everywhere(tmp_path):
    row, other = Row("disk", "s", "torch", 1), image("xfs")
    wanted = [Wanted(target="disk", strategy="s", format="torch", fault="clock")]
    assert (
        loaded(tmp_path, [DISK, *crashed("s")], wanted=wanted).safety.level_of(row) is Level.UNKNOWN
    )
    records = [DISK, other, *crashed("s"), *bounded("s", "clock", ["lost"], target=other)]
    assert loaded(tmp_path, records, wanted=[]).safety.level_of(row) is Level.UNSAFE


@pytest.mark.parametrize(("name", "status"), [("finished", 0), ("skipped", 3), ("failed", 1)])
def test_compare_sees_a_scenario_change(tmp_path, name, status):
    old = load_results([write(tmp_path / "old.jsonl", ORDINARY, wanted=[])])
    new = loaded(tmp_path, [*ORDINARY, *SCENARIOS[name][0]], wanted=[])
    assert check(compare(old, new), None, verdicts=True).exit_status == status


@pytest.mark.parametrize(
    ("verdict", "level"), [("intact", Level.SAFE), ("untested", Level.UNKNOWN)]
)
def test_a_borrowed_control_run_brings_its_scenarios(tmp_path, verdict, level):
    other = image("xfs")
    records = [DISK, other, *crashed("s"), *crashed("s", other, none=None)]
    records += bounded("s", "none", [verdict], **LARGE)
    safety = loaded(tmp_path, records, wanted=[]).safety
    assert safety.level_of(Row(other.name, "s", "torch", 1)) is level
