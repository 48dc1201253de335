import os
import re
from concurrent.futures import Future

import pytest
import torch

from durabench.records.cells import Row
from durabench.records.schema import Run
from durabench.report.load.results import Results, load_results
from durabench.report.render.markdown import markdown_page
from durabench.report.sections.snippets import snippet
from durabench.strategies.contract import wait_for_acknowledgement
from durabench.strategies.registry import resolve
from durabench.strategies.sharded import over_ranks
from durabench.system.processes.groups import call_group
from tests.report.canned import DISK, crashed, timings, write
from tests.support.commands import durabench, each, records, verdict

NO_RESULTS = Results([])
AS_A_CLASS = """

class Pasted:
    def __init__(self, directory):
        self.directory = directory

    def save(self, state, step):
        return save(state, self.directory, step)

    def load(self):
        return load(self.directory)
"""


def pasted(strategy, format="torch", ranks=1):
    """The code that is shown for a result of the first release, which stored none."""
    names = {}
    exec(snippet(Row("disk", strategy, format, ranks), NO_RESULTS).text, names)
    return names


def result_recommending(path, facts, ranks=1):
    records = [DISK, *timings(facts.name, 1, ranks=ranks), *crashed(facts.name, ranks=ranks)]
    return write(path, records, strategies=[facts])


def code_in_report(*result_files):
    page = markdown_page(load_results(result_files))
    return re.findall(r"```python\n#[^\n]*\n(.*?)\n```", page, re.DOTALL)


def state_of(step):
    return {"weight": torch.full((64,), float(step))}


@pytest.mark.parametrize("format", ["torch", "safetensors", "numpy"])
@pytest.mark.parametrize("options", ["", "+fsync", "+fsync+dirsync", "+fsync+dirsync+async"])
@pytest.mark.parametrize("placement", ["overwrite", "new-file", "rename", "marker"])
def test_a_recipe_saves_rotates_and_resumes(tmp_path, placement, options, format):
    code = pasted(placement + options, format)
    assert code["load"](tmp_path) is None
    for step in range(8, 12):
        state = state_of(step)
        returned = code["save"](state, tmp_path, step)
        state["weight"].zero_()
    if isinstance(returned, Future):
        returned.result()
    assert torch.equal(code["load"](tmp_path)["weight"], state_of(11)["weight"])
    assert len(os.listdir(tmp_path)) == {"new-file": 2, "marker": 4}.get(placement, 1)


def test_the_recipes_flush_and_rename_in_order(tmp_path, monkeypatch):
    calls = []
    fsync, replace = os.fsync, os.replace

    def noting_fsync(descriptor):
        calls.append("directory" if os.path.isdir(descriptor) else os.fstat(descriptor).st_size)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", lambda *paths: (calls.append("rename"), replace(*paths)))
    pasted("rename+fsync+dirsync")["save"](state_of(1), tmp_path, 1)
    assert calls == [(tmp_path / "checkpoint.pt").stat().st_size, "rename", "directory"]


def test_new_file_falls_back_from_a_torn_file_and_never_starts_afresh(tmp_path):
    code = pasted("new-file+fsync+dirsync")
    for step in (1, 2):
        code["save"](state_of(step), tmp_path, step)
    older, newer = sorted(tmp_path.iterdir())
    newer.write_bytes(b"")
    assert torch.equal(code["load"](tmp_path)["weight"], state_of(1)["weight"])
    older.write_bytes(b"")
    with pytest.raises(EOFError):
        code["load"](tmp_path)


@pytest.mark.parametrize("strategy", ["durable", "durable+async"])
def test_the_durable_writers_snippets(tmp_path, strategy):
    wait_for_acknowledgement(pasted(strategy)["save"](state_of(3), tmp_path, 3))
    assert torch.equal(torch.load(tmp_path / "checkpoint.pt")["weight"], state_of(3)["weight"])


@pytest.mark.parametrize("strategy", ["saver", "snapshot", "model-loader"])
def test_the_systems_snippets(tmp_path, strategy):
    wait_for_acknowledgement(pasted(strategy)["save"](state_of(3), str(tmp_path), 3))
    assert torch.equal(pasted(strategy)["load"](str(tmp_path))["weight"], state_of(3)["weight"])


@pytest.mark.parametrize("strategy", ["durable", "rename+fsync+dirsync+async"])
def test_each_rank_gets_its_own_shard_back(tmp_path, strategy):
    def rank(number):
        code = pasted(strategy, ranks=2)
        assert code["load"](tmp_path) is None
        for step in range(8, 11):
            state = state_of(step + 100 * number)
            returned = code["save"](state, tmp_path, step)
        if returned:
            returned.result()
        return code["load"](tmp_path)["weight"][0].item()

    assert call_group(2, rank, 60) == [10, 110]
    assert len(list(tmp_path.glob("commit-*"))) == 1


@pytest.mark.parametrize(
    ("strategy", "format"), [("mine:Saver", ""), ("dcp", "own"), ("rename", "minidb")]
)
def test_there_is_no_code_where_we_have_none_to_paste(strategy, format):
    assert snippet(Row("disk", strategy, format, 1), NO_RESULTS) is None


def test_the_report_shows_the_code_that_each_result_stored(tmp_path):
    alone, sharded = resolve("durable").facts(), over_ranks(resolve("durable")).facts()
    older = alone.model_copy(update={"source": "print('as another release saved')"})
    files = [
        result_recommending(tmp_path / "one.jsonl", older),
        result_recommending(tmp_path / "two.jsonl", sharded, ranks=2),
    ]
    assert code_in_report(*files) == [older.source, sharded.source]
    assert "dist.barrier" in sharded.source


@pytest.mark.long
def test_the_code_in_a_report_survives_crashes_as_a_users_class(tmp_path):
    name = "rename+fsync+dirsync+async"
    (code,) = code_in_report(result_recommending(tmp_path / "run.jsonl", resolve(name).facts()))
    (tmp_path / "as_shown.py").write_text(code + AS_A_CLASS)
    unflushed = code.replace("    flush_directory(directory)\n", "")
    (tmp_path / "unflushed.py").write_text(unflushed + AS_A_CLASS)
    expected = {name: "intact", "as_shown:Pasted": "intact", "unflushed:Pasted": "rolled-back"}
    done = durabench(
        *("crash", "--size", "16KiB", "--fault", "power-cut", "--engine", "model"),
        *("--max-states", 30, "--out", "out.jsonl", *each("--strategy", *expected)),
        cwd=tmp_path,
    )
    out = tmp_path / "out.jsonl"
    assert done.returncode == 1, done.stderr
    assert {strategy: verdict(out, strategy, "power-cut") for strategy in expected} == expected
    assert [facts.source for facts in records(out, Run)[0].strategies] == [code, "", ""]
