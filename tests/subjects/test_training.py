"""The probe and the judge of a training script, on crash states that are made by hand."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.training.frameworks import import_frameworks
from durabench.subjects.training.probe import saved_step
from durabench.subjects.training.script import TrainingScript
from durabench.subjects.training.values import candidates_in, difference, values_in
from durabench.system.linux.landlock import can_confine
from durabench.system.scratch.folders import remove_tree
from tests.support.commands import ROOT

SCRIPT = ROOT / "tests/support/training_script.py"


class Job:
    """The test's script in a folder of its own, after one run that was never crashed."""

    def __init__(self, tmp_path, *ways, folder="ck", writable=None, **more):
        import_frameworks(["torch._dynamo"])
        self.directory, self._output = tmp_path / "job", tmp_path / "output"
        self.script = TrainingScript(
            SCRIPT, (folder, *ways), tmp_path, 120, writable=writable, **more
        )
        self.printed = self.run()
        self.script = replace(self.script, reference=self.findings)

    def run(self, stops=False):
        remove_tree(self.directory)
        self.directory.mkdir()
        with self._output.open("wb") as output:
            ending, self.error = self.script.ended(self.directory, output.fileno(), stops)
        self.findings = ending and ending.findings
        return self._output.read_bytes()

    def judged(self, printed):
        judgement = self.script.judge(self.directory, printed)
        return judgement.verdict, judgement.acked_step, judgement.loaded_step


@pytest.mark.parametrize(
    ("ways", "verdict", "resumed"),
    [
        ("", Verdict.INTACT, 3),
        ("background", Verdict.INTACT, 3),
        ("exports", Verdict.INTACT, 3),
        ("never-loads", Verdict.LOST, None),
        ("no-optimizer", Verdict.CORRUPT, 3),
        ("no-random", Verdict.CORRUPT, 3),
    ],
)
def test_a_script_is_stopped_after_its_first_save(tmp_path, ways, verdict, resumed):
    job = Job(tmp_path, *ways.split())
    assert job.findings.saved_on_the_way == [3, 6]
    assert saved_step(job.printed) == 9
    assert job.judged(job.run(stops=True)) == (verdict, 3, resumed)


@pytest.mark.parametrize(("ways", "verdict"), [("", "intact"), ("no-optimizer", "corrupt")])
def test_the_steps_after_the_last_save_are_compared_too(tmp_path, ways, verdict):
    job = Job(tmp_path, "runs-on", *ways.split())
    assert job.judged(job.printed) == (verdict, 9, 9)


def test_a_model_exported_after_the_last_checkpoint_is_compared(tmp_path):
    job = Job(tmp_path, "runs-on", "final")
    assert job.judged(job.printed)[0] is Verdict.INTACT
    (job.directory / "ck/final.pt").write_bytes(b"")
    assert job.judged(job.printed)[0] is Verdict.CORRUPT


def test_the_same_files_pass_or_fail_by_what_had_been_saved(tmp_path):
    job = Job(tmp_path)
    before_the_last_save = job.printed.rsplit(b"[durabench]", 1)[0]
    (job.directory / "ck/step-9.pt").unlink()
    assert job.judged(before_the_last_save) == (Verdict.INTACT, 6, 6)
    (job.directory / "ck/step-9.pt").unlink()
    assert job.judged(job.printed) == (Verdict.ROLLED_BACK, 9, 6)


@pytest.mark.parametrize(
    ("ways", "detail"), [("", "exited with status 1"), ("forgiving", "silently started")]
)
def test_a_torn_checkpoint_is_a_loss_whether_or_not_the_script_says_so(tmp_path, ways, detail):
    job = Job(tmp_path, "in-place", *ways.split())
    printed = job.run(stops=True)
    (job.directory / "ck/last.pt").write_bytes(b"")
    judgement = job.script.judge(job.directory, printed)
    assert judgement.verdict is Verdict.LOST
    assert detail in judgement.detail


@pytest.mark.parametrize(("ways", "verdict"), [("", "intact"), ("never-loads", "lost")])
def test_steps_at_every_start_are_not_taken_for_lost_work(tmp_path, ways, verdict):
    job = Job(tmp_path, "warms-up", *ways.split())
    assert job.judged(job.run(stops=True))[0] == verdict


def test_a_thread_that_never_rests_does_not_hold_back_the_acknowledgements(tmp_path):
    assert Job(tmp_path, "monitor").findings.saved_on_the_way == [3, 6]


def test_only_the_named_checkpoints_count(tmp_path):
    job = Job(tmp_path, checkpoints="step-6*")
    assert (saved_step(job.printed), [*job.findings.last_checkpoint]) == (6, ["ck/step-6.pt"])


@pytest.mark.parametrize(("ways", "alike"), [("", True), ("unseeded", False)])
def test_forked_runs_share_no_seed(tmp_path, ways, alike):
    job = Job(tmp_path, *ways.split())
    job.run()
    assert (job.findings.last_checkpoint == job.script.reference.last_checkpoint) is alike


def test_a_script_that_is_not_deterministic_passes_only_in_doubt_and_can_still_fail(tmp_path):
    job = Job(tmp_path, "unseeded", deterministic=False)
    printed = job.run(stops=True)
    assert job.script.judge(job.directory, printed).reason is Reason.NOT_DETERMINISTIC
    remove_tree(job.directory / "ck")
    assert job.judged(printed) == (Verdict.LOST, 3, None)


@pytest.mark.skipif(not can_confine(), reason="The kernel has no Landlock.")
@pytest.mark.parametrize("allowed", [False, True])
def test_files_outside_the_folder_are_kept_from_the_script(tmp_path, allowed):
    precious = tmp_path / "home/ck/best.pt"
    precious.parent.mkdir(parents=True)
    precious.write_bytes(b"a month of training")
    writable = (tmp_path / "home",) if allowed else ()
    job = Job(tmp_path, "wipes", folder=str(precious.parent), writable=writable)
    assert precious.exists() is not allowed
    assert ("Permission denied" in str(job.error)) is not allowed


def _torch(folder, state):
    torch.save(state, folder / "last.ckpt")


def _safetensors(folder, state):
    save_file(state["model"], folder / "model.safetensors")
    torch.save(state["optimizer"], folder / "optimizer.pt")
    (folder / "random_states_0.pkl").write_bytes(pickle.dumps((state["numpy"], state["python"])))


def _dcp(folder, state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def _state(weight=1.0, rate=0.1, numpy_seed=0, python_seed=0, saved_at=1.0, path="/a"):
    return {
        "model": {"weight": torch.full((3,), weight)},
        "optimizer": {"param_groups": [{"lr": rate}]},
        "numpy": np.random.RandomState(numpy_seed).get_state(),
        "python": random.Random(python_seed).getstate(),
        "saved_at": saved_at,
        "path": path,
    }


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("write", [_torch, _safetensors, _dcp])
def test_values_are_compared_and_times_and_names_are_not(tmp_path, write):
    def saved(name, **changes):
        (tmp_path / name / f"run-{name}").mkdir(parents=True)
        write(tmp_path / name / f"run-{name}", _state(**changes))
        return tmp_path / name

    first = saved("first")
    expected = {name: found for name in candidates_in(first) if (found := values_in(first / name))}
    assert not difference(expected, saved("later", saved_at=2.0, path="/b"))
    changes = {"weight": 1.0000001, "rate": 0.2, "numpy_seed": 1, "python_seed": 1}
    for name, value in changes.items():
        assert difference(expected, saved(name, **{name: value})), name


def test_an_older_or_unpublished_checkpoint_cannot_fill_a_gap_in_the_last(tmp_path):
    for name in ("step-1", "step-2", ".durabench-1.staging"):
        (tmp_path / name).mkdir()
        _safetensors(tmp_path / name, _state(weight=float(name != "step-1")))
    last = {name: values_in(tmp_path / name) for name in candidates_in(tmp_path, "step-2")}
    assert not difference(last, tmp_path)
    (tmp_path / "step-2/optimizer.pt").unlink()
    assert "step-2/optimizer.pt is missing" in difference(last, tmp_path)
