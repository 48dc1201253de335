import pytest

from durabench.records.schema import Outcome
from durabench.records.verdicts import Verdict
from durabench.report.analysis.recommendations import recommend
from durabench.report.load.results import load_results
from tests.report.canned import (
    DISK,
    MEMORY,
    control,
    crashed,
    image,
    loaded,
    search,
    timings,
    typical,
    write,
)


def recommended(folder, records, **more):
    recommendation = recommend(loaded(folder, records, **more))[0]
    return [timed.row.strategy for timed in recommendation.recommended]


def with_a_fast_one(*evidence):
    return [DISK, *timings("slow", 2), *crashed("slow"), *timings("fast", 1), *evidence]


def test_the_least_stall_and_the_soonest_durable_among_the_safe(tmp_path):
    assert recommended(tmp_path, typical()) == ["durable+async", "durable"]


def test_the_faster_wins_when_it_is_safe(tmp_path):
    assert recommended(tmp_path, with_a_fast_one(*crashed("fast"))) == ["fast"]


@pytest.mark.parametrize("fault", ["none", "kill", "io_error", "power_cut"])
@pytest.mark.parametrize("verdict", [None, *(v for v in Verdict if v is not Verdict.INTACT)])
def test_anything_short_of_intact_bars_a_strategy(tmp_path, fault, verdict):
    assert recommended(tmp_path, with_a_fast_one(*crashed("fast", **{fault: verdict}))) == ["slow"]


@pytest.mark.parametrize(
    "more",
    [
        search("fast", "kill", ["lost"], engine="model"),
        search("fast", "kill", ["lost"], size_bytes=2**31),
        control("fast", "corrupt", size_bytes=2**31),
        [MEMORY, *control("fast", "corrupt", MEMORY)],
    ],
    ids=["by the model", "at full size", "in a timed save", "with no fault elsewhere"],
)
def test_one_failure_bars_a_strategy(tmp_path, more):
    assert recommended(tmp_path, with_a_fast_one(*crashed("fast"), *more)) == ["slow"]


def test_crashes_of_one_rank_or_format_do_not_vouch_for_another(tmp_path):
    assert recommended(tmp_path, [DISK, *timings("x", 1, ranks=4), *crashed("x")]) == []
    assert recommended(tmp_path, [DISK, *timings("x", 1, format="numpy"), *crashed("x")]) == []
    assert recommended(tmp_path, [DISK, *timings("x", 1, ranks=4), *crashed("x", ranks=4)]) == ["x"]


@pytest.mark.parametrize(
    "target",
    [MEMORY, DISK.model_copy(update={"mount_options": "rw,nobarrier"})],
    ids=["tmpfs", "nobarrier"],
)
def test_storage_that_is_not_durable_gets_no_recommendation(tmp_path, target):
    (recommendation,) = recommend(loaded(tmp_path, typical(target)))
    assert not recommendation.recommended
    assert "memory" in recommendation.why_none or "nobarrier" in recommendation.why_none


@pytest.mark.parametrize(
    ("filesystem", "expected"),
    [("ext4", ["x"]), ("ext4:noatime", ["x"]), ("xfs", []), ("ext4:data=journal", [])],
)
def test_only_an_image_of_a_like_mount_stands_in_for_power_cuts(tmp_path, filesystem, expected):
    scratch = image(filesystem)
    cuts = search("x", "power-cut", ["intact"], target=scratch)
    records = [DISK, scratch, *timings("x", 1), *crashed("x", power_cut=None), *cuts]
    assert recommended(tmp_path, records) == expected


@pytest.mark.parametrize("status", [None, "interrupted", "failed"])
def test_an_unfinished_run_recommends_nothing(tmp_path, status):
    assert recommended(tmp_path, typical(), status=status) == []


def test_wherever_a_run_is_cut_short_a_failing_search_never_reads_as_intact(tmp_path):
    quiet = search("x", "power-cut", ["intact"] * 2)
    busy = [r.model_copy(update={"trial" if isinstance(r, Outcome) else "id": "busy"})
            for r in search("x", "power-cut", ["intact", "lost"])]  # fmt: skip
    records = [DISK, *search("y", "kill", ["intact"]), *quiet, *busy]
    for kept in range(4, len(records) + 1):
        path = write(tmp_path / "cut.jsonl", records[:kept], status=None)
        finished, cut = load_results([path]).safety.cells
        assert finished.verdict is Verdict.INTACT
        assert cut.verdict is not Verdict.INTACT


def test_a_win_within_the_noise_is_called_one(tmp_path):
    def doubt(rival_s, **rounds):
        records = [DISK, *timings("a", 1, **rounds), *timings("b", rival_s, **rounds)]
        (recommendation,) = recommend(loaded(tmp_path, records + crashed("a") + crashed("b")))
        return recommendation.soonest_durable.doubt

    assert doubt(1.01) == "tied"
    assert doubt(1.01, jitter=(1, 1.3, 0.7, 1.2, 0.8)) == "too close to call"
    assert doubt(2, jitter=(1, 1.01, 0.99)) == "too few rounds"
    assert doubt(2) is None


@pytest.mark.parametrize(("name", "safe"), [("marker", True), ("new-file", False)])
def test_a_file_that_is_loaded_while_it_may_have_holes_is_never_recommended(tmp_path, name, safe):
    name += "+fsync+dirsync"
    expected = [name] if safe else []
    assert recommended(tmp_path, [DISK, *timings(name, 1), *crashed(name)]) == expected


def test_a_finished_file_that_has_lost_its_failures_recommends_nothing(tmp_path):
    records = [DISK, *timings("fast", 1), *crashed("fast", kill="lost")]
    assert recommended(tmp_path, [r for r in records if getattr(r, "verdict", "") != "lost"]) == []


@pytest.mark.parametrize(("journal", "safer"), [(True, "durable"), (False, "marker+fsync+dirsync")])
def test_the_strategy_to_try_next_suits_the_filesystem(tmp_path, journal, safer):
    disk = DISK.model_copy(update={"journal": journal})
    records = [disk, *timings("x", 1, target=disk), *crashed("x", disk, kill="lost")]
    (found,) = recommend(loaded(tmp_path, records))
    assert found.why_none.endswith(f"Try --strategy {safer}.")
