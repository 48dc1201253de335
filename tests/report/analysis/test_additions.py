"""The code that a report offers is pasted where it says, and the same search must then find no loss."""

import runpy
import textwrap

import pytest

from durabench.records.cells import Level
from durabench.records.verdicts import EngineName, Fault
from durabench.report.analysis import statements
from durabench.report.analysis.additions import Place
from durabench.report.analysis.failures import chief_failures
from durabench.report.sections.failures import code_to_add, failure_facts
from durabench.report.sections.source_lines import lines_before_fault
from tests.report.analysis.job_repairs import searched

MODULE = """\
import os
import torch
from tests.report.analysis.job_savers import as_bytes, flush

class Mine:
    def __init__(self, directory):
        self.directory = directory

    def load(self):
        found = sorted(self.directory.glob("[0-9]*"))
        return torch.load(found[-1] / "a" if found[-1].is_dir() else found[-1]) if found else None

    def save(self, state, step):
        staged, final = self.directory / "staged", self.directory / str(step)
"""
SAVES = {
    "no flush at all": """
        torch.save(state, staged)
        staged.rename(final)""",
    "no flush of the directory": """
        staged.write_bytes(as_bytes(state))
        flush(staged)
        os.replace(staged, final)""",
    "no flush of a file in a folder": """
        staged.mkdir(exist_ok=True)
        torch.save(state, staged / "a")
        flush(staged)
        os.rename(staged, final)
        flush(self.directory)""",
    "data still in a buffer": """
        with open(staged, "wb", buffering=2**20) as file:
            file.write(as_bytes(state))
            os.fsync(file.fileno())
        os.replace(staged, final)
        flush(self.directory)""",
}


def cut(path, lines):
    path.write_text("\n".join(lines) + "\n")
    saver = runpy.run_path(str(path), run_name="mine")["Mine"]
    return searched(saver, Fault.POWER_CUT, path.parent, engine=EngineName.MODEL)


def pasted(lines, additions):
    groups = [[line] for line in lines]
    for addition in additions:
        line, group = lines[addition.source.line - 1], groups[addition.source.line - 1]
        code = textwrap.indent(addition.code, line[: len(line) - len(line.lstrip())]).split("\n")
        at = {Place.BEFORE: 0, Place.AFTER: len(group)}[addition.place]
        group[at:at] = code
    return [line for group in groups for line in group]


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_the_offered_code_mends_the_saver(save, tmp_path):
    lines = (MODULE + save).split("\n")
    (failure,) = chief_failures(cut(tmp_path / "mine.py", lines))
    facts = dict(failure_facts(failure))
    assert facts["Smallest case"].startswith("The power is cut after")
    assert "at mine.py:" in facts["Your code"]
    assert facts["Not flushed"]
    assert all(" mine.py:" in order for order, _ in code_to_add(failure))
    assert " mine.py:" in "".join(lines_before_fault(failure.outcome, failure.trial.events))
    assert cut(tmp_path / "mine.py", pasted(lines, failure.additions)).level is Level.SAFE


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("os.replace(staged, self.path)", "self.path"),
        ("staged.replace(path.with_suffix(suffix))", "path.with_suffix(suffix)"),
        ('with path.open("wb") as file:', "path"),
        ("torch.save(state, folder / name)", "folder / name"),
        ("os.replace(staged, self.next_name())", None),
        ("os.rename(old, new, src_dir_fd=folder, dst_dir_fd=folder)", None),
        ("folder.mkdir(parents=True)", None),
        ("shutil.move(staged, folder)", None),
        ("os.replace(", None),
    ],
)
def test_a_path_is_quoted_only_if_it_would_mean_the_same_again(text, path):
    assert statements.made_path(text) == path
