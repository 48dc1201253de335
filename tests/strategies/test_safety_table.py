"""The script that measures the libraries' table, and writes it into the manual."""

import re
import subprocess
import sys

import pytest

from durabench.strategies.libraries import LIBRARIES
from tests.support.commands import ROOT

SCRIPT = ROOT / "scripts/safety_table.py"
START, END = "<!-- scripts/safety_table.py writes from here -->", "<!-- to here -->"


def update(page, *arguments):
    folder = page.parent
    flags = ["--update", f"--page={page}", f"--dir={folder}", f"--out={folder / 'cells'}"]
    command = [sys.executable, SCRIPT, *arguments, "--size=64KiB", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def rows(page):
    table = page.read_text().partition(START)[2].partition(END)[0]
    found = re.findall(r"^\| `(\S+)` \| (.*) \|$", table, re.MULTILINE)
    return {name: entries.split(" | ") for name, entries in found}


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(f"Before.\n{START}\n{END}\nAfter.\n")
    return path


@pytest.mark.long
def test_it_marks_a_loss_that_needs_close_to_fail_and_keeps_the_rest_of_the_page(page):
    pytest.importorskip("safetensors", "0.8", reason="Older releases may overwrite in place.")
    done = update(page, "dcp,save-file", "io-error")
    assert done.returncode == 0, done.stderr
    first = rows(page)
    assert first["dcp"][:2] == ["not measured", "lost"]
    assert re.fullmatch(
        r"lost if `close` fails, else intact \((\d+) of \1\)", first["save-file"][1]
    )

    page.write_text(page.read_text().replace("| `ignite` | not measured", "| `ignite` | stuck"))
    wanted = page.read_text()
    page.write_text(wanted.replace("| not measured | lost |", "| not measured | intact |"))
    assert update(page, "dcp,save-file", "io-error").returncode == 0
    assert page.read_text() == wanted
    assert wanted.startswith("Before.\n")
    assert wanted.endswith("\nAfter.\n")


def test_it_does_not_put_new_cells_beside_those_of_other_versions(page):
    table = "| Strategy | Kill |\n| --- | --- |\n| `dcp` | lost |\n\nMeasured with torch 1.0."
    page.write_text(text := f"{START}\n{table}\n{END}\n")
    done = update(page, "save-file", "kill")
    assert (done.returncode, page.read_text()) == (2, text)
    assert "other conditions" in done.stderr
    assert list((page.parent / "cells").iterdir()) == []


def test_the_manual_has_a_row_for_every_adapter():
    assert rows(ROOT / "docs/libraries.md").keys() == LIBRARIES.keys() - {"safetensors"}
