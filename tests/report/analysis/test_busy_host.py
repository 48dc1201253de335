"""A busy host is never called a slow disk, and a slow disk on a quiet host always is."""

import pytest

from durabench.records.host_load import HostLoad
from durabench.records.sizes import GIB, MIB
from durabench.records.speed.busy_rounds import Competitor, competitors
from durabench.records.speed.intervals import Ranking
from durabench.report.analysis.checks import check
from durabench.report.analysis.comparison import compare, compare_within
from durabench.report.analysis.recommendations import recommend
from durabench.report.analysis.warnings import all_warnings
from durabench.report.load.results import load_results
from durabench.report.render.markdown import as_markdown
from durabench.report.render.tables import timings_table
from durabench.report.sections.comparison import comparison_sections
from tests.report.canned import (
    BUSY,
    BUSY_DISK,
    DISK,
    QUIET,
    baselines,
    crashed,
    image,
    loaded,
    timings,
    under,
    write,
)


def load(**changes):
    return QUIET.model_copy(update=changes)


@pytest.fixture
def compared(tmp_path):
    def both(old, new):
        files = (
            write(tmp_path / "old.jsonl", [DISK, *old]),
            write(tmp_path / "new.jsonl", [DISK, *new]),
        )
        return compare(*(load_results([file]) for file in files))

    return both


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        (None, None),
        (HostLoad(), None),
        (QUIET, None),
        (BUSY, Competitor.PROGRAMS),
        (load(other_cpu_s=15, cores=64), None),
        (load(window_s=0.03, own_cpu_s=0.02, other_cpu_s=0.03, steal_s=0.02), None),
        (load(steal_s=6, cores=64), Competitor.NEIGHBOURS),
        (load(steal_s=6, cores=64, own_cpu_s=150), None),
        (load(throttled_s=8, cores=64, other_cpu_s=10), Competitor.CPU_LIMIT),
        (load(throttled_s=8, cores=64), None),
        (BUSY_DISK, Competitor.DISK_USERS),
        (load(own_io_bytes=MIB, other_io_bytes=8 * MIB), None),
        (load(own_io_bytes=20 * GIB, other_io_bytes=GIB), None),
    ],
)
def test_what_makes_a_round_busy(recorded, expected):
    assert list(competitors(recorded)) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("old_load", "new_load", "new_s", "ranking", "status"),
    [
        (QUIET, QUIET, 3, Ranking.SLOWER, 1),
        (None, None, 3, Ranking.SLOWER, 1),
        (None, QUIET, 3, Ranking.SLOWER, 1),
        (BUSY, QUIET, 3, Ranking.SLOWER, 1),
        (QUIET, BUSY, 3, Ranking.BUSY_HOST, 3),
        (QUIET, BUSY_DISK, 3, Ranking.BUSY_HOST, 3),
        (None, BUSY, 3, Ranking.BUSY_HOST, 3),
        (BUSY, BUSY, 3, Ranking.BUSY_HOST, 3),
        (QUIET, BUSY, 0.5, Ranking.FASTER, 0),
        (QUIET, BUSY, 1, Ranking.TOO_CLOSE, 0),
        (None, None, 1, Ranking.TOO_CLOSE, 0),
        # A busy baseline could hide a slowdown.
        (BUSY, QUIET, 1, Ranking.TOO_CLOSE, 3),
        (BUSY, QUIET, 0.5, Ranking.BUSY_HOST, 3),
    ],
)
def test_only_a_quiet_side_is_called_slower(compared, old_load, new_load, new_s, ranking, status):
    old = under(old_load, timings("x", 1) + baselines(1, 0))
    comparison = compared(old, under(new_load, timings("x", new_s) + baselines(new_s, 0)))
    found = {c.measure_label: c.ranking for c in comparison.pairs[0].times}
    assert (found["stall"], found["durable"], found["direct"]) == (ranking,) * 3
    assert check(comparison, 0.1, False).exit_status == status


@pytest.mark.parametrize(("quiet_s", "status"), [(1, 0), (2, 1)])
def test_the_quiet_rounds_decide_if_there_are_enough(compared, quiet_s, status):
    new = under(QUIET, timings("x", quiet_s)[:4]) + under(BUSY, timings("x", 5) * 4)
    comparison = compared(timings("x", 1), new)
    assert check(comparison, 0.1, False).exit_status == status
    assert "the busy ones are left out" in as_markdown(comparison_sections(comparison))


@pytest.mark.parametrize(("busy", "status"), [(1, 1), (2, 3)])
def test_one_busy_round_of_four_does_not_excuse_a_slow_disk(compared, busy, status):
    rounds = timings("x", 3)[:4]
    new = under(BUSY, rounds[:busy]) + under(QUIET, rounds[busy:])
    assert check(compared(timings("x", 1), new), 0.1, False).exit_status == status


def test_the_load_is_among_what_differed(compared):
    def text(old_load, new_load):
        sides = under(old_load, timings("x", 1)), under(new_load, timings("x", 3))
        return as_markdown(comparison_sections(compared(*sides)))

    cause = "in 5 of 5 measurements, other programs took 75% of the cores"
    assert f"| Host load | quiet | busy: {cause} |" in text(QUIET, BUSY)
    assert "| slower |" not in text(QUIET, BUSY)
    assert "load is not recorded in old.jsonl and new.jsonl" in text(None, None)
    assert "Nothing that is recorded." in text(QUIET, QUIET)
    assert "busy" not in text(QUIET, QUIET)


@pytest.mark.parametrize(
    ("command", "recorded", "ranking"),
    [
        ("run", BUSY, Ranking.SLOWER),
        ("run", BUSY_DISK, Ranking.BUSY_HOST),
        ("bench", BUSY, Ranking.BUSY_HOST),
    ],
)
def test_what_was_timed_in_turns_met_the_same_processors(tmp_path, command, recorded, ranking):
    ext4, xfs = image("ext4"), image("xfs")
    times = (
        timings("x", 1, target=ext4) + timings("x", 3, target=xfs) + timings("y", 3, target=ext4)
    )
    records = [ext4, xfs, *under(recorded, times), *crashed("x", ext4), *crashed("y", ext4)]
    results = loaded(tmp_path, records, command=command)
    assert compare_within(results).pairs[0].times[0].ranking is ranking
    doubt = recommend(results)[0].soonest_durable.doubt
    assert doubt is (None if ranking is Ranking.SLOWER else ranking)


@pytest.mark.parametrize(("busy", "warned"), [(0, False), (1, False), (10, True)])
def test_a_report_warns_of_a_busy_run(tmp_path, busy, warned):
    rounds = timings("x", 1) * 4
    results = loaded(tmp_path, [DISK, *under(BUSY, rounds[:busy]), *under(QUIET, rounds[busy:])])
    assert any("Busy host" in note.message for note in all_warnings(results)) is warned


def test_the_table_tells_busy_from_quiet_and_from_unknown(tmp_path):
    rounds = [under(recorded, timings("x", 1))[0] for recorded in (BUSY, QUIET, None)]
    assert list(timings_table(loaded(tmp_path, [DISK, *rounds]))["busy_host"]) == [
        True,
        False,
        None,
    ]
