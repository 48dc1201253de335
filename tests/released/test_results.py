"""Results of the first release report as they did, except where their "safe" was wrong."""

import pytest

from durabench.records.schema import Note, Target
from durabench.report.analysis.recommendations import recommend
from durabench.report.load.results import load_results
from durabench.report.render.markdown import markdown_page
from tests.report.canned import DISK, crashed, loaded, search, timings

CAVEAT = "Whether a drive honours flushes"


def recommended(results):
    return {timed.row.strategy for choice in recommend(results) for timed in choice.recommended}


def test_a_pass_on_an_image_with_a_journal_says_nothing_of_a_target_without_one(released):
    path = released / "run.jsonl"
    assert not recommended(load_results([path]))
    assert "has no journal" in markdown_page(load_results([path]))
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if "without a journal" not in line))
    assert recommended(load_results([path]))


def test_a_plug_check_with_the_power_left_on_removes_no_caveat(released):
    assert CAVEAT in markdown_page(load_results([released / "run.jsonl", released / "plug.jsonl"]))


@pytest.mark.parametrize(("filesystem", "expected"), [("xfs", {"durable"}), ("fuse.rclone", set())])
def test_the_model_vouches_only_for_a_local_disk(tmp_path, filesystem, expected):
    target = Target(name="mount", filesystem=filesystem)
    cuts = search("durable", "power-cut", ["intact"], "model", target)
    records = [
        target,
        *timings("durable", 1, target=target),
        *crashed("durable", target, power_cut=None),
    ]
    assert recommended(loaded(tmp_path, records + cuts)) == expected


@pytest.mark.parametrize(
    ("name", "states", "safe"), [("x", 19, False), ("x", 20, True), ("durable", 3, True)]
)
def test_a_sample_counts_as_it_did(tmp_path, name, states, safe):
    cuts = search(name, "power-cut", ["intact"] * states, total=200)
    records = [DISK, *timings(name, 1), *crashed(name, power_cut=None), *cuts]
    assert bool(recommended(loaded(tmp_path, records))) == safe


def test_a_class_that_never_got_the_models_second_opinion_is_not_recommended(tmp_path):
    records = [DISK, *timings("mine:Mine", 1), *crashed("mine:Mine")]
    assert not recommended(loaded(tmp_path, records))
    modelled = search("mine:Mine", "power-cut", ["intact"], "model")
    assert recommended(loaded(tmp_path, records + modelled)) == {"mine:Mine"}


def test_facts_that_were_sentences_still_count(tmp_path):
    hidden = search("x", "io-error", ["rolled-back"], detail="it hid the error and acknowledged")
    assert "The save hid the error" in markdown_page(loaded(tmp_path, [DISK, *hidden]))
    blind = Note(
        message="--check does not mention {dir}, so it may never look at the crash states."
    )
    passed = [DISK, *search("program", "power-cut", ["intact"])]
    levels = [loaded(tmp_path, r, command="audit").safety.level for r in (passed, [*passed, blind])]
    assert levels == ["safe", "unknown"]
