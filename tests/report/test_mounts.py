"""What a report recommends for a network mount, and the words that it may use there."""

import re

import pytest

from durabench.records.cells import Level
from durabench.records.schema import Target
from durabench.report.analysis.comparison import compare
from durabench.report.analysis.recommendations import recommend
from durabench.report.analysis.storage_rankings import storage_rankings
from durabench.report.load.results import load_results
from durabench.report.render.html import html_page
from durabench.report.render.junit import junit_xml
from durabench.report.render.markdown import markdown_page
from durabench.report.render.plots.galleries import strategy_galleries
from durabench.report.render.tables import timings_table
from durabench.report.render.terminal import summary
from tests.report.canned import (
    DISK,
    crashed,
    crashed_on_a_mount,
    loaded,
    mount,
    printed,
    timings,
    typical,
    write,
)

QUICK, SOON = "marker+async", "rename+fsync+dirsync"
FORGETFUL = mount(survives_power_cut=False, survives_with_second_flush=False)
CALLED_DURABLE = re.compile(r"durable in|Durable soonest|Stall +Durable|at once")


def timed(target, **verdicts):
    """One strategy stalls least and is flushed soonest, but the other is at the server first."""
    return [
        target,
        *timings(QUICK, 0.1, 0.5, target, at_server_s=7),
        *timings(SOON, 1, 1, target, at_server_s=2),
        *crashed_on_a_mount(QUICK, target, **verdicts),
        *crashed_on_a_mount(SOON, target, **verdicts),
    ]


def named(results):
    return [timings.row.strategy for timings in recommend(results)[0].recommended]


def text_of(results):
    return printed(summary(results), width=2000)


def test_a_strategy_that_is_safe_under_every_fault_is_recommended_as_usual(tmp_path):
    results = loaded(tmp_path, timed(mount()))
    assert not recommend(results)[0].limited
    assert CALLED_DURABLE.search(text_of(results))


@pytest.mark.parametrize(
    ("target", "unknown"),
    [
        (mount(survives_power_cut=False, survives_with_second_flush=True), set()),
        (FORGETFUL, {"power-cut"}),
        (mount(survives_client_loss=False), {"power-cut", "client-loss"}),
    ],
)
def test_a_pass_is_unknown_where_even_a_careful_save_is_lost(tmp_path, target, unknown):
    cells = loaded(tmp_path, timed(target)).safety.cells
    assert {cell.fault for cell in cells if cell.level is not Level.SAFE} == unknown


def test_where_the_server_loses_flushed_data_the_fastest_are_named_with_that_loss(tmp_path):
    results = loaded(tmp_path, timed(FORGETFUL, power_cut="rolled-back"))
    assert named(results) == [QUICK, SOON]
    text = text_of(results)
    (line,) = (line for line in text.splitlines() if "are safe under" in line)
    assert "kill, io-error, client-loss and link-loss only" in line
    assert "fault of the server" in line
    assert "Mend the server." in line
    assert "at the server in 2.00 s" in text
    assert "def save(" in text
    assert "power-cut: real mount" not in text
    assert not CALLED_DURABLE.search(text)


def test_on_the_users_own_mount_the_power_cut_and_the_link_are_unknown(tmp_path):
    results = loaded(tmp_path, timed(mount(access="commands"), power_cut=None, link_loss=None))
    text = text_of(results)
    assert named(results) == [QUICK, SOON]
    assert "safe under kill, io-error and client-loss only" in text
    assert "a power cut of the server would leave is unknown" in text
    assert "a dropped link would leave is unknown" in text
    assert "is the fastest that is known to flush everything" in text
    assert not CALLED_DURABLE.search(text)


@pytest.mark.parametrize(
    "verdicts",
    [
        *({fault: "lost"} for fault in ("kill", "io_error", "client_loss", "link_loss")),
        *({fault: None} for fault in ("kill", "io_error", "client_loss")),
        {"client_loss": "untested"},
    ],
    ids=str,
)
def test_anything_short_of_a_pass_on_the_client_bars_a_strategy(tmp_path, verdicts):
    assert named(loaded(tmp_path, timed(FORGETFUL, power_cut="lost", **verdicts))) == []


def test_a_mount_that_loses_every_checkpoint_gets_its_remedy_and_no_strategy(tmp_path):
    results = loaded(tmp_path, timed(mount(survives_client_loss=False), client_loss="rolled-back"))
    text = text_of(results)
    assert named(results) == []
    assert "Mend the client." in text
    assert "Try --strategy" not in text
    assert "def save(" not in text
    assert not CALLED_DURABLE.search(text)


def test_a_mount_whose_client_was_never_lost_is_sent_to_the_flags_that_test_it(tmp_path):
    plain = Target(name="bucket", filesystem="fuse.rclone")
    text = text_of(loaded(tmp_path, typical(plain)))
    assert "--other-client DIR" in text
    assert "--fs ext4" not in text
    assert not CALLED_DURABLE.search(text)


def test_every_kind_of_report_has_the_facts_the_blame_and_the_limit_of_a_test_server(tmp_path):
    results = loaded(tmp_path, timed(FORGETFUL, power_cut="rolled-back"))
    pages = [html_page(results), markdown_page(results)]
    for text in (*pages, junit_xml(results)):
        assert re.search(r"At fault\W+(dt><dd>)?the server", text)
        assert "proves nothing about Amazon" in text
    assert all("a careful save is lost" in page and "At server" in page for page in pages)
    assert set(timings_table(results)["at_server_s"]) == {2, 7}
    titles = [gallery.title for gallery in strategy_galleries(results)]
    assert titles == ["Stall against time to the server", "Where the time goes"]


def test_mounts_are_ranked_by_the_time_to_the_server_and_never_against_a_disk(tmp_path):
    cached, direct = mount("cached"), mount("direct")
    records = [
        *(DISK, *timings("x", 0.01), *crashed("x")),
        *(cached, *timings("x", 0.1, target=cached, at_server_s=6)),
        *(direct, *timings("x", 1, target=direct, at_server_s=1)),
    ]
    (ranking,) = storage_rankings(loaded(tmp_path, records))
    assert [entrant.target for entrant in ranking.entrants] == ["direct", "cached"]


@pytest.mark.parametrize(
    ("other", "targets"),
    [
        (mount(survives_power_cut=None, on_link_loss=""), 1),
        (mount(survives_client_loss=False), 2),
        (mount(access="commands"), 2),
        (mount().model_copy(update={"mount": None}), 1),
    ],
    ids=["probed for fewer faults", "behaves differently", "another client", "a real cut"],
)
def test_mounts_of_one_name_are_merged_only_if_they_behave_alike(tmp_path, other, targets):
    paths = [
        write(tmp_path / f"{name}.jsonl", [target, *crashed_on_a_mount(name, target)])
        for name, target in (("a", mount()), ("b", other))
    ]
    assert len(load_results(paths).targets) == targets


def test_a_served_mount_is_never_paired_with_another_by_a_guess(tmp_path):
    def results(name):
        return load_results([write(tmp_path / f"{name}.jsonl", typical() + timed(mount(name)))])

    def pairs(old, new):
        return [pair.new_target for pair in compare(results(old), results(new)).pairs]

    assert pairs("sshfs", "sshfs") == ["disk", "sshfs"]
    assert pairs("sshfs", "s3fs") == ["disk"]


def test_a_gap_on_the_client_is_shown_although_the_servers_power_cut_failed(tmp_path):
    records = timed(FORGETFUL, power_cut="lost", client_loss="untested")
    text = text_of(loaded(tmp_path, records))
    assert "see what was not tested" in text
    assert f"The loss of the client for {SOON}" in text
