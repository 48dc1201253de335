import json
import os

import pytest
import torch

from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB, TIB
from durabench.runs.planning import plan_crash, plan_run
from durabench.runs.request import Request
from durabench.timing.order import interleaved
from tests.support.commands import ROOT
from tests.support.small_mounts import small_tmpfs


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"workload": "quik"}, "Did you mean quick"),
        ({"formats": ["numpi"]}, "Did you mean numpy"),
        ({"faults": ["powercut"]}, "Did you mean power-cut"),
        ({"size": ""}, "not a size"),
        (
            {"size": "8TiB", "strategies": ["rename+async"]},
            r"16 TiB of memory.*Try --size \d+[GM]iB",
        ),
        ({"size": "1G", "from_checkpoint": "a.pt"}, "Drop --size"),
        ({"strategies": ["nowhere:Mine"]}, "No module named 'nowhere'"),
        ({"strategies": ["own_strategy:Carefull"]}, "Did you mean Careful"),
        ({"strategies": ["pathlib:Path"]}, "no save or load"),
        ({"strategies": ["saver"], "ranks": 2}, "one process only"),
        ({"timeout": "0"}, "cannot be 0"),
    ],
)
def test_bad_input_names_the_cause_and_leaves_nothing(tmp_path, monkeypatch, flags, words):
    monkeypatch.syspath_prepend(ROOT / "workloads")
    with pytest.raises(BadInputError, match=words):
        plan_run(Request([str(tmp_path)], **flags))
    assert os.listdir(tmp_path) == []


def test_the_default_shrinks_and_says_so_but_a_chosen_size_never_does(tmp_path):
    with small_tmpfs(tmp_path / "small", "size=200m") as small:
        plan = plan_run(Request([str(small)]))
        assert plan.bank.size_bytes == 64 * MIB
        assert "made smaller, to 64 MiB" in plan.notes[-1].message
        with pytest.raises(BadInputError, match=r"of space.*Try --size 64MiB"):
            plan_run(Request([str(small)], size="128MiB"))


def test_the_plan_says_which_files_made_the_bank(tmp_path):
    for name in ("model.bin", "optimizer.pt"):
        torch.save({"w": torch.ones(MIB, dtype=torch.uint8)}, tmp_path / name)
    plan = plan_run(Request([str(tmp_path)], from_checkpoint=tmp_path))
    assert plan.bank.size_bytes == 2 * MIB
    assert "model.bin, optimizer.pt" in plan.notes[0].message


def test_a_checkpoint_larger_than_memory_is_weighed_and_never_shrunk(tmp_path):
    entry = {"dtype": "U8", "shape": [4 * TIB], "data_offsets": [0, 4 * TIB]}
    header, path = json.dumps({"w": entry}).encode(), tmp_path / "sparse.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + 4 * TIB)
    with pytest.raises(BadInputError, match=r"4 TiB bank needs.*--size \d+[GM]iB in place of"):
        plan_run(Request([str(tmp_path)], from_checkpoint=path))
    path.unlink()


def test_an_engine_narrows_the_default_faults(tmp_path):
    request = Request([str(tmp_path)], strategies=["rename"], engine="Model")
    assert plan_crash(request).searches.faults == ("kill", "power-cut")


def test_rounds_are_interleaved_in_seeded_order():
    order = interleaved("abcdef", 3, seed=1)
    assert order == interleaved("abcdef", 3, seed=1) != interleaved("abcdef", 3, seed=2)
    rounds = ["".join(cell for number, cell in order if number == n) for n in (1, 2, 3)]
    assert [number for number, _ in order] == sorted([1, 2, 3] * 6)
    assert all(sorted(cells) == list("abcdef") for cells in rounds)
    assert len(set(rounds)) == 3
