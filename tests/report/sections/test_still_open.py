"""What a report says when an adaptive run's budget ended first."""

import shlex

import pytest

from durabench.records.speed.standings import MOST_ROUNDS
from durabench.report.render.html import html_page
from durabench.report.render.terminal import summary
from tests.report.canned import DISK, bounded, crashed, loaded, printed, timings

NOISY = (1, 1.3, 0.7, 1.2, 0.8)
ADAPTIVE = {"rounds": 2, "most_rounds": MOST_ROUNDS, "flags": ["--size", "1GiB"]}


def pair(rival_s, **rounds):
    timed = [*timings("a", 1, **rounds), *timings("b", rival_s, **rounds)]
    return [DISK, *timed, *crashed("a"), *crashed("b")]


def first_answer(results):
    return printed(summary(results), width=400).split("What a save costs")[0]


def test_an_undecided_ranking_comes_with_the_command_that_goes_on(tmp_path):
    results = loaded(tmp_path, pair(1.05, jitter=NOISY), **ADAPTIVE)
    text = first_answer(results)
    assert "Still open on disk: which of a and b stalls least" in text
    assert "ended after 5 rounds" in text
    (command,) = (line for line in text.splitlines() if "durabench run" in line)
    flags = "--size 1GiB --strategy a --strategy b --rounds 20"
    assert shlex.split(command) == ["durabench", "run", "disk=DIR", *flags.split()]
    assert "Still open" in html_page(results)


@pytest.mark.parametrize(("rival_s", "ties"), [(2, False), (1.01, True)])
def test_nothing_is_open_after_a_ranking_or_a_tie(tmp_path, rival_s, ties):
    text = first_answer(loaded(tmp_path, pair(rival_s), **ADAPTIVE))
    assert "Still open" not in text
    assert ("ties, to within 20%, with b" in text) == ties


def test_an_adaptive_run_needs_more_evidence_than_a_single_look(tmp_path):
    records = pair(2, jitter=(1, 1.02, 0.98, 1.01))
    assert "too few rounds" not in first_answer(loaded(tmp_path, records, rounds=4))
    assert "too few rounds" in first_answer(loaded(tmp_path, records, **ADAPTIVE))


def test_a_faster_strategy_whose_search_was_cut_is_open_and_not_recommended(tmp_path):
    cut = [*crashed("fast", kill=None), *bounded("fast", "kill", ["intact"], bound=9)]
    records = [DISK, *timings("slow", 2), *crashed("slow"), *timings("fast", 1), *cut]
    table, rest = first_answer(loaded(tmp_path, records, **ADAPTIVE)).split("Still open on disk:")
    assert "fast" not in table
    assert "whether fast, which was faster, is safe" in rest
    assert "--strategy fast --fault kill --size 4MiB --budget 0" in rest


@pytest.mark.parametrize("timed_after", [False, True])
def test_an_interrupt_in_a_later_round_leaves_finished_searches_finished(tmp_path, timed_after):
    timed, searched = timings("a", 1), crashed("a")
    records = [*searched, *timed] if timed_after else [*timed, *searched]
    results = loaded(tmp_path, [DISK, *records], status="interrupted", **ADAPTIVE)
    assert all(cell.verdict.tested for cell in results.safety.cells) == timed_after
