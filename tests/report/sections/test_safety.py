"""The terminal, the Markdown and the page must draw the same conclusion."""

import pytest

from durabench.report.load.results import load_results
from durabench.report.render.html import html_page
from durabench.report.render.markdown import markdown_page
from durabench.report.render.terminal import summary
from tests.report.canned import DISK, crashed, loaded, printed, typical, write

SCRATCH = DISK.model_copy(update={"name": "scratch", "asked": False})
CONCLUSIONS = {
    "intact": "Every state was intact under",
    "lost": "Some crash state was not intact.",
    "untested": "No loss was seen, but the evidence does not show",
}
SAVER_ALONE = "judges the saver alone"


def terminal(results):
    return printed(summary(results))


each_form = pytest.mark.parametrize("report", [terminal, markdown_page, html_page])


def conclusions_in(text):
    return [verdict for verdict, words in CONCLUSIONS.items() if words in text]


@each_form
@pytest.mark.parametrize("verdict", CONCLUSIONS)
def test_a_result_with_no_timings_has_a_conclusion(tmp_path, report, verdict):
    text = report(loaded(tmp_path, [DISK, *crashed("x", kill=verdict)]))
    assert conclusions_in(text) == [verdict]
    assert SAVER_ALONE not in text


@each_form
def test_a_test_with_no_directory_says_that_it_judged_the_saver_alone(tmp_path, report):
    assert SAVER_ALONE in report(loaded(tmp_path, [SCRATCH, *crashed("x", SCRATCH)]))


def test_a_merged_page_names_the_file_that_judged_a_saver_alone(tmp_path):
    timed = write(tmp_path / "timed.jsonl", typical())
    alone = write(tmp_path / "alone.jsonl", [SCRATCH, *crashed("x", SCRATCH)])
    text = markdown_page(load_results([timed, alone]))
    assert "**In alone.jsonl:** No directory was named" in text
    assert conclusions_in(text) == []
