import pytest

from durabench.report.analysis.warnings import all_warnings
from tests.report.canned import DISK, MEMORY, baselines, loaded, timings, typical


def test_a_clean_run_has_none(tmp_path):
    assert all_warnings(loaded(tmp_path, typical() + baselines(1, 0.9, "buffered"))) == []


@pytest.mark.parametrize(
    ("records", "words"),
    [
        (timings("x", 1, jitter=(1, 1.5, 0.6, 2, 1.1)), "Noise"),
        (timings("x", 1, restore_cold=False), "Warm read"),
        (baselines(1, 0.001, "buffered"), "too fast to be real"),
    ],
)
def test_each_comes_with_a_remedy(tmp_path, records, words):
    (note,) = all_warnings(loaded(tmp_path, [DISK, *records]))
    assert words in note.message
    assert note.remedy


def test_what_is_only_natural_is_not_warned_of(tmp_path):
    in_memory = timings("x", 1, target=MEMORY, restore_cold=False)
    records = [DISK, MEMORY, *baselines(1, 0.001, "direct"), *in_memory]
    assert all_warnings(loaded(tmp_path, records + baselines(1, 0, "buffered", MEMORY))) == []
