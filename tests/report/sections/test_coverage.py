"""Every kind of report says how much was searched, and warns of leaks."""

import re

import pytest

from durabench.records.cells import Level
from durabench.records.schema import Leak
from durabench.records.sizes import MIB
from durabench.report.render.html import html_page
from durabench.report.render.junit import junit_xml
from durabench.report.render.markdown import markdown_page
from durabench.report.render.terminal import recovery_summary
from tests.report.canned import BOUND, DISK, bounded, cell, loaded, printed, search

SEARCHED = [
    DISK,
    *bounded("s", "kill", ["intact"] * 7, bound=5, total=82, same=300),
    *bounded("s", "kill", ["intact"] * 3, scenario="in the first save"),
    *bounded("s", "kill", ["intact"] * 2, scenario="in a large save", size_bytes=64 * MIB),
]


def terminal(results):
    return printed(recovery_summary(results), width=400)


EVERY_KIND = pytest.mark.parametrize("render", [terminal, markdown_page, html_page, junit_xml])


@EVERY_KIND
def test_a_finished_bound_reads_as_finished(tmp_path, render):
    text = render(loaded(tmp_path, SEARCHED, wanted=[]))
    counts = "all 10 states of its bound and 2 more, and skipped 300 as the same"
    assert re.search(r"10 of 10 +2 +300", text) if render is terminal else counts in text
    assert BOUND in text
    assert "in the first save; in a large save" in text
    assert "of 87" not in text


def test_scenarios_share_the_line_of_their_engine(tmp_path):
    text = terminal(loaded(tmp_path, SEARCHED, wanted=[]))
    assert re.findall(r"live at .*? [MK]iB", text) == ["live at 4 MiB"]


def test_an_unfinished_bound_reads_as_unfinished(tmp_path):
    text = terminal(loaded(tmp_path, [DISK, *bounded("s", "kill", ["intact"], bound=5)], wanted=[]))
    assert "1 of 5" in text
    assert "stopped after 1 of the 5 states of its bound" in text


def test_a_result_with_no_bound_claims_none(tmp_path):
    text = terminal(loaded(tmp_path, [DISK, *search("s", "kill", ["intact"] * 45, total=82)]))
    assert "45 of 82" in text
    assert "bound" not in text.lower()


@EVERY_KIND
def test_a_leak_is_a_warning_that_leaves_the_status_alone(tmp_path, render):
    leaks = [
        Leak(**cell("s"), what="files", per="crash", growth=4, repeats=4, examples=["tmpa1"]),
        Leak(**cell("s"), what="bytes", per="crash", growth=8 * MIB, repeats=4),
        Leak(**cell("s"), what="descriptors", per="save", growth=99, repeats=99, deleted_bytes=MIB),
    ]
    assert "leak" not in render(loaded(tmp_path, SEARCHED, wanted=[])).replace(tmp_path.name, "")
    results = loaded(tmp_path, [*SEARCHED, *leaks], wanted=[])
    assert results.safety.level is Level.SAFE
    text = render(results)
    assert (
        "a leak: it left 4 more files and 8 MiB more after 4 crashes. For example: tmpa1." in text
    )
    assert "99 more open descriptors after 99 saves. They keep 1 MiB of deleted files" in text
    assert "Close every file" in text
