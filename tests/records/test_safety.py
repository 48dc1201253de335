"""One meaning of "safe": every way of telling the user must give the answer that the definition does."""

import json
from dataclasses import dataclass
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from durabench.cli.running import conclude
from durabench.pytest_plugin import require_safe
from durabench.records.cells import Level, Row
from durabench.records.schema import StrategyFacts, Target, Trial, Wanted
from durabench.records.verdicts import DEFAULT_FAULTS, Fault, Verdict
from durabench.report.analysis.recommendations import recommend
from durabench.report.load.results import load_results
from durabench.report.render.junit import junit_xml
from durabench.storage.directory import Directory
from durabench.storage.filesystems import FilesystemSpec
from durabench.storage.image import Image
from tests.report.canned import DISK, MEMORY, control, image, search, timings, write

NO_JOURNAL = DISK.model_copy(update={"journal": False})
NO_BARRIERS = DISK.model_copy(update={"mount_options": "rw,nobarrier"})
ELSEWHERE = [
    Target(name="disk", filesystem=name) for name in ("nfs4", "fuse.rclone", "wekafs", "overlay")
]
TARGETS = [DISK, NO_JOURNAL, NO_BARRIERS, MEMORY, *ELSEWHERE]
ENGINES = {"kill": ["live", "model"], "io-error": ["live"], "power-cut": ["block", "model"]}


@dataclass
class Made:
    """One search of one fault, as a run may have left it."""

    engine: str
    verdicts: list
    required_left: int = 0
    ran: bool = True


def mostly(usual, *others):
    """Safe results need everything to go right, so trouble must be rare for them to turn up."""
    return st.sampled_from([usual] * 6 * len(others) + list(others))


def made(fault):
    verdicts = st.lists(mostly(Verdict.INTACT, *Verdict), min_size=1, max_size=2)
    engines = st.sampled_from(ENGINES[fault])
    return st.builds(Made, engines, verdicts, mostly(0, 1), mostly(True, False))


def stands_for(target, fault, engine):
    """The definition, written apart from the code that it checks."""
    if not target.asked:
        return True
    if fault == "power-cut" and (target.volatile or "nobarrier" in target.mount_options):
        return False
    if engine == "live":
        return True
    kinder = fault == "power-cut" and engine == "model" and target.journal is False
    return target.filesystem == "ext4" and not kinder


def expected_level(target, searches, complete):
    verdicts = [verdict for one in searches.values() if one.ran for verdict in one.verdicts]
    if any(verdict.unsafe for verdict in verdicts):
        return Level.UNSAFE
    covered = all(
        one.ran and not one.required_left and stands_for(target, fault, one.engine)
        for fault, one in searches.items()
    )
    intact = all(verdict is Verdict.INTACT for verdict in verdicts)
    return Level.SAFE if complete and covered and intact else Level.UNKNOWN


def result(path, target, searches, complete=True, more=(), **facts):
    records = [target, *timings("x", 1, target=target), *control("x", target=target), *more]
    for fault, one in searches.items():
        found = search("x", fault, one.verdicts, one.engine, target) if one.ran else []
        tried = len(one.verdicts)
        counts = {"required_tried": tried, "required_total": tried + one.required_left}
        records += [r.model_copy(update=counts) if isinstance(r, Trial) else r for r in found]
    cell = {"target": target.name, "strategy": "x", "format": "torch"}
    wanted = [Wanted(**cell, fault=fault) for fault in (Fault.NONE, *searches)]
    strategies = [StrategyFacts(name="x", format="torch", **facts)]
    status = "complete" if complete else "interrupted"
    return write(path, records, status, wanted=wanted, strategies=strategies)


def by_junit(results):
    root = ElementTree.fromstring(junit_xml(results))
    assert root.get("skipped") == "0"
    if root.get("failures") != "0":
        return Level.UNSAFE
    return Level.SAFE if root.get("errors") == "0" else Level.UNKNOWN


def fixture_passes(path):
    try:
        require_safe(path)
    except pytest.fail.Exception:
        return False
    return True


def test_the_status_junit_the_fixture_and_the_report_agree(tmp_path, capsys):
    seen = set()

    @settings(
        derandomize=True,
        max_examples=200,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.one_of(st.just(DISK), st.sampled_from(TARGETS)),
        mostly(True, False),
        st.fixed_dictionaries({fault: made(fault) for fault in DEFAULT_FAULTS}),
        mostly(True, False),
    )
    def check(target, asked, searches, complete):
        target = target.model_copy(update={"asked": asked})
        path = result(tmp_path / "r.jsonl", target, searches, complete)
        expected, results = expected_level(target, searches, complete), load_results([path])
        seen.add(expected)
        capsys.readouterr()
        assert conclude(path) == {Level.SAFE: 0, Level.UNSAFE: 1, Level.UNKNOWN: 3}[expected]
        assert f"\n{expected.capitalize()}. " in capsys.readouterr().out
        assert by_junit(results) is expected
        assert fixture_passes(path) == (expected is Level.SAFE)
        assert bool(recommend(results)[0].recommended) == (expected is Level.SAFE)
        assert results.safety.level_of(Row(target.name, "x", "torch", 1)) is expected
        assert all(cell.gaps for cell in results.safety.cells if cell.level is Level.UNKNOWN)

    check()
    assert seen == set(Level)


def power_cuts(path, target, engine, required_left=0, **more):
    return result(
        path, target, {"power-cut": Made(engine, [Verdict.INTACT], required_left)}, **more
    )


def level(*paths):
    """Of the files together. Their label makes them one storage, though each has the same timings."""
    for number, path in enumerate(paths):
        run, *others = path.read_text().splitlines(keepends=True)
        path.write_text(json.dumps(json.loads(run) | {"seed": number}) + "\n" + "".join(others))
    return load_results(paths, ["one"] * len(paths)).safety.level


def test_a_later_run_settles_an_earlier_ones_gap_only_if_it_has_none_itself(tmp_path):
    modelled = power_cuts(tmp_path / "a.jsonl", NO_JOURNAL, "model")
    cut_short = power_cuts(tmp_path / "b.jsonl", NO_JOURNAL, "block", required_left=1)
    whole = power_cuts(tmp_path / "c.jsonl", NO_JOURNAL, "block")
    assert level(modelled, cut_short) is Level.UNKNOWN
    assert level(modelled, cut_short, whole) is Level.SAFE


def test_a_real_cut_vouches_for_the_storage_and_never_for_a_search(tmp_path):
    nfs = ELSEWHERE[0]
    modelled = power_cuts(tmp_path / "a.jsonl", nfs, "model")
    cut_short = power_cuts(tmp_path / "b.jsonl", nfs, "model", required_left=1)
    pulled = power_cuts(tmp_path / "c.jsonl", nfs, "plug")
    assert level(modelled) is Level.UNKNOWN
    assert level(modelled, pulled) is Level.SAFE
    assert level(cut_short, pulled) is Level.UNKNOWN
    # Without a journal few cuts do harm, so one that did none makes the model no better a stand-in.
    bare = [power_cuts(tmp_path / f"{name}.jsonl", NO_JOURNAL, name) for name in ("model", "plug")]
    assert level(*bare) is Level.UNKNOWN


def test_an_image_never_makes_up_for_a_search_that_was_wanted_and_never_ran(tmp_path):
    searches = {
        fault: Made("live", [Verdict.INTACT], ran=fault != "power-cut") for fault in DEFAULT_FAULTS
    }
    twin = [image("ext4"), *search("x", "power-cut", ["intact"], target=image("ext4"))]
    path = result(tmp_path / "a.jsonl", DISK, searches, more=twin)
    assert load_results([path]).safety.level_of(Row("disk", "x", "torch", 1)) is Level.UNKNOWN


def test_a_verdict_on_the_saver_alone_never_settles_a_question_about_storage(tmp_path):
    asked = power_cuts(tmp_path / "a.jsonl", ELSEWHERE[0], "model")
    alone = power_cuts(
        tmp_path / "b.jsonl", ELSEWHERE[0].model_copy(update={"asked": False}), "block"
    )
    assert (level(alone), level(asked, alone)) == (Level.SAFE, Level.UNKNOWN)


@pytest.mark.parametrize(("verifies", "expected"), [(True, Level.SAFE), (False, Level.UNKNOWN)])
def test_an_unfinished_file_needs_a_loader_that_verifies_it(tmp_path, verifies, expected):
    facts = {"exposes_unfinished_files": True, "loader_verifies": verifies}
    assert level(power_cuts(tmp_path / "a.jsonl", DISK, "block", **facts)) is expected


def test_a_later_run_settles_a_search_that_could_not_be_made(tmp_path):
    untested = result(tmp_path / "a.jsonl", DISK, {"power-cut": Made("model", [Verdict.UNTESTED])})
    assert level(untested) is Level.UNKNOWN
    assert level(untested, power_cuts(tmp_path / "b.jsonl", DISK, "block")) is Level.SAFE


@pytest.mark.parametrize(("proven", "expected"), [(True, Level.SAFE), (False, Level.UNKNOWN)])
def test_one_real_cut_clears_only_code_that_is_already_proven(tmp_path, proven, expected):
    assert level(power_cuts(tmp_path / "a.jsonl", DISK, "plug", proven=proven)) is expected


def test_an_image_is_no_more_durable_than_the_directory_that_was_asked_about(tmp_path):
    def on(host):
        target = Image.on(Directory(tmp_path, host), FilesystemSpec("ext4")).target
        return level(power_cuts(tmp_path / "a.jsonl", target, "block"))

    assert [on(host) for host in (NO_BARRIERS, MEMORY, ELSEWHERE[0])] == [Level.UNKNOWN] * 3
    assert on(DISK) is on(MEMORY.model_copy(update={"asked": False})) is Level.SAFE


@pytest.mark.parametrize(("target", "status"), [(DISK, 0), (MEMORY, 3), (ELSEWHERE[0], 3)])
def test_a_finding_of_run_does_not_hide_a_target_that_is_out_of_reach(tmp_path, target, status):
    finding = search("overwrite", "kill", ["lost"], target=target)
    path = power_cuts(tmp_path / "a.jsonl", target, "model", more=finding)
    assert load_results([path]).safety.run_status == status
