import os
from concurrent.futures import Future

import pytest
import torch

from durabench.report.analysis.grid import Row
from durabench.report.sections.snippets import snippet
from durabench.system.processes.groups import call_group


def pasted(strategy, format="torch", ranks=1, **names):
    exec(snippet(Row("disk", strategy, format, ranks)).text, names)
    return names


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
        returned = code.get("save_in_background", code["save"])(state, tmp_path, step)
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
    pasted(strategy, state=state_of(3), path=tmp_path / "model.pt")
    assert torch.equal(torch.load(tmp_path / "model.pt")["weight"], state_of(3)["weight"])


def test_the_systems_snippets(tmp_path):
    for strategy, loaded in (("saver", "state"), ("snapshot", "states")):
        code = pasted(strategy, state=state_of(3), step=3, directory=tmp_path / strategy)
        assert torch.equal(code[loaded].get("node0", code[loaded])["weight"], state_of(3)["weight"])
    model = torch.nn.Linear(2, 2)
    loader = pasted("model-loader", model=model, directory=tmp_path / "models")["loader"]
    assert torch.equal(loader.load(loader.latest())["weight"], model.weight)


@pytest.mark.parametrize("strategy", ["durable", "rename+fsync+dirsync+async"])
def test_each_rank_gets_its_own_shard_back(tmp_path, strategy):
    def rank(number):
        code = pasted(strategy, ranks=2)
        assert code["load"](tmp_path) is None
        for step in range(8, 11):
            state = state_of(step + 100 * number)
            returned = code.get("save_in_background", code["save"])(state, tmp_path, step)
        if returned:
            returned.result()
        return code["load"](tmp_path)["weight"][0].item()

    assert call_group(2, rank, 60) == [10, 110]
    assert len(list(tmp_path.glob("commit-*"))) == 1


def test_there_is_no_code_for_what_is_the_users_own():
    assert snippet(Row("disk", "mine:Saver", "", 1)) is None
