"""The line that a report offers for each library."""

import pytest

from durabench.snippets.one_line_fixes import one_line
from durabench.strategies.libraries import LIBRARIES
from tests.support.commands import ROOT, durabench
from tests.support.libraries import library

FIXED = [name.removesuffix("+durable") for name in LIBRARIES if name.endswith("+durable")]


def test_a_librarys_failure_comes_with_the_line_to_paste(tmp_path):
    flags = ["--fault=power-cut", "--engine=model", "--size=64KiB", "--fail-fast"]
    done = durabench("crash", "--strategy=save-file", *flags, cwd=tmp_path, surveyed=False)
    assert done.returncode == 1, done.stderr
    assert "    from durabench import save_safetensors as save_file\n" in done.stdout


@pytest.mark.parametrize("name", FIXED)
def test_the_line_runs_and_is_the_manuals_and_goes_only_to_the_stock_library(name):
    line = library(name).fix
    assert line == one_line(name)
    assert not library(f"{name}+durable").fix
    exec(line, {})
    assert f"`{line.partition('  #')[0]}`" in (ROOT / "docs/integrations.md").read_text()
