import re
from pathlib import Path

import pytest
import torch

import durabench
from durabench.snapshot import MultiNodeSnapshotManager
from tests.engines.block.subjects import require
from tests.support import commands


@pytest.mark.parametrize("engine", ["live", "model", "block"])
def test_a_recording_replays_as_it_did(released, engine):
    if engine == "block":
        require()
    expected = Path(__file__).with_name(f"{engine}-replay.txt").read_text()
    state_id = re.match(r"State (\d+)", expected)[1]
    done = commands.durabench("replay", f"{engine}.jsonl", state_id, cwd=released)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr


def test_a_plug_log_still_names_its_checkpoint(released):
    done = commands.durabench("plug", "check", "drive", "--log", "plug.log", cwd=released)
    assert "step 2 was acknowledged, and step 2 came back" in done.stdout


def test_the_librarys_checkpoints_and_indexes_load(released):
    def holds(state, number):
        return torch.equal(state["w"], torch.arange(4.0) + number)

    assert holds(durabench.load(released / "library/model.pt"), 1)
    assert holds(durabench.Saver(released / "library/saver").restore(), 3)
    step, nodes = MultiNodeSnapshotManager(released / "library/snapshots", "minidb").load_latest()
    assert (step, holds(nodes["a"], 2), holds(nodes["b"], -2)) == (2, True, True)
