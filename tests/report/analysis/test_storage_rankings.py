"""A result with several targets says which one wins, and claims no more than it shows."""

import pytest

from durabench.records.schema import BankFacts
from durabench.report.analysis.storage_rankings import storage_rankings
from durabench.report.load.results import load_results
from durabench.report.render.html import html_page
from durabench.report.render.markdown import markdown_page
from durabench.report.render.terminal import summary
from durabench.report.sections.storage_rankings import winner_line
from tests.report.canned import (
    BUSY,
    DISK,
    MEMORY,
    QUIET,
    crashed,
    image,
    loaded,
    printed,
    timings,
    typical,
    under,
    write,
)

EXT4, XFS, BTRFS = map(image, ("ext4", "xfs", "btrfs"))
OTHER = DISK.model_copy(update={"name": "other", "device": "/dev/vdb"})


def on(target, time_s, strategy="x", **changes):
    return [
        target,
        *timings(strategy, time_s, target=target, **changes),
        *crashed(strategy, target),
    ]


def said(results):
    return [f"{line.lead} {line.text}" for line in map(winner_line, storage_rankings(results))]


@pytest.mark.parametrize("page", [html_page, markdown_page, lambda found: printed(summary(found))])
def test_every_report_names_the_winner_in_its_first_answer(tmp_path, page):
    text = page(loaded(tmp_path, typical(EXT4, slowdown=2) + typical(XFS)))
    assert text.index("xfs image wins.") < text.index("What plain torch.save loses")
    assert (
        "With durable, a save is written and flushed in 800 ms on xfs image and 1.60 s on ext4"
        in text
    )
    assert "2.00x (1.94 to 2.06)" in text.partition("Storage ranked by durable, 2 GiB")[2]


def test_images_are_ranked_apart_from_directories(tmp_path):
    assert said(loaded(tmp_path, on(DISK, 1) + on(XFS, 2))) == []
    lines = said(loaded(tmp_path, on(DISK, 4) + on(OTHER, 3) + on(XFS, 1) + on(EXT4, 2)))
    assert [line.partition(".")[0] for line in lines] == ["other wins", "xfs image wins"]


def test_a_winner_must_beat_every_other_target(tmp_path):
    erratic = on(BTRFS, 3, jitter=(0.1, 0.1, 1, 1, 1))
    (line,) = said(loaded(tmp_path, on(XFS, 1) + on(EXT4, 2) + erratic))
    assert line.startswith("No storage is shown to win.")
    assert "too close to call against btrfs image" in line


def test_too_few_rounds_name_no_winner(tmp_path):
    (line,) = said(loaded(tmp_path, on(XFS, 1, jitter=(1, 1)) + on(EXT4, 9, jitter=(1, 1))))
    assert line.startswith("No storage is shown to win.")
    assert "--rounds 4" in line


@pytest.mark.parametrize(
    ("verdict", "winner", "words"),
    [
        ("intact", "xfs", ""),
        ("lost", "ext4", "strategy is unsafe on xfs image"),
        ("untested", "ext4", "strategy was not shown to be safe on xfs image"),
    ],
)
def test_speed_never_wins_over_safety(tmp_path, verdict, winner, words):
    fast = [XFS, *timings("x", 1, target=XFS), *crashed("x", XFS, power_cut=verdict)]
    (line,) = said(loaded(tmp_path, on(EXT4, 2) + fast))
    assert line.startswith(f"{winner} image wins.")
    assert "1.00 s on xfs image" in line
    assert words in line


def test_with_nothing_crashed_the_lead_is_in_speed_alone(tmp_path):
    records = [XFS, EXT4, *timings("x", 1, target=XFS), *timings("x", 2, target=EXT4)]
    (line,) = said(loaded(tmp_path, records))
    assert line.startswith("xfs image leads, on speed alone.")
    assert "not shown to be safe" in line


def test_memory_never_wins(tmp_path):
    (line,) = said(loaded(tmp_path, on(MEMORY, 0.1) + on(DISK, 2)))
    assert line.startswith("disk wins.")
    assert "Nothing on memory survives a power cut." in line
    more = MEMORY.model_copy(update={"name": "more"})
    (line,) = said(loaded(tmp_path, on(MEMORY, 0.1) + on(more, 2)))
    assert line.startswith("No storage wins.")


def test_targets_are_ranked_by_one_strategy_and_one_size(tmp_path):
    records = on(XFS, 2) + on(XFS, 0.1, "y") + on(EXT4, 1) + on(BTRFS, 0.1, size_bytes=1024)
    (line,) = said(loaded(tmp_path, records))
    assert line.startswith("ext4 image wins.")
    assert "were not timed on btrfs image" in line


@pytest.mark.parametrize("cold", [True, False])
def test_a_warm_restore_is_not_ranked(tmp_path, cold):
    (line,) = said(loaded(tmp_path, on(XFS, 1) + on(EXT4, 2, restore_s=0.1, restore_cold=cold)))
    assert ("Restores are fastest on ext4 image." in line) is cold


@pytest.mark.parametrize(
    ("shape", "recorded", "leads"),
    [
        ("transformer", QUIET, ["disk wins"]),
        ("transformer", BUSY, ["No storage is shown to win"]),
        ("mixed", QUIET, []),
    ],
)
def test_two_runs_are_ranked_only_on_equal_terms(tmp_path, shape, recorded, leads):
    slow = [OTHER, *under(recorded, timings("x", 3, target=OTHER)), *crashed("x", OTHER)]
    bank = BankFacts(shape=shape, size_bytes=1, tensors=1)
    files = write(tmp_path / "a.jsonl", on(DISK, 1)), write(tmp_path / "b.jsonl", slow, bank=bank)
    assert [line.partition(".")[0] for line in said(load_results(files))] == leads
