"""The durable ``Trainer`` in real runs."""

import importlib
import json
import os
from pathlib import Path

import pytest

from durabench.integrations.common.wholeness import MANIFEST
from durabench.system.processes.groups import call_group
from tests.integrations import jobs
from tests.integrations.jobs import forked, names, run

transformers = pytest.importorskip("transformers")
Trainer = importlib.import_module("durabench.integrations.trainer").Trainer
STOCK = transformers.Trainer


def train(kind, folder, stop_at, resume=None, **settings):
    """Return the step from which the run resumed, and its final weights."""
    started = []

    class Stop(transformers.TrainerCallback):
        def on_train_begin(self, arguments, state, control, **more):
            started.append(state.global_step)

        def on_step_end(self, arguments, state, control, **more):
            control.should_training_stop = state.global_step >= stop_at

    defaults = {"save_steps": 1, "max_steps": 6, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | settings
    )
    data = [{"points": point, "labels": 0} for point in jobs.points()]
    trainer = kind(jobs.Network(), arguments, train_dataset=data, eval_dataset=data)
    trainer.add_callback(Stop())
    trainer.train(resume_from_checkpoint=resume)
    return started[0], jobs.weights(trainer.model)


def test_each_class_resumes_from_the_others_folders_to_the_same_bits(tmp_path):
    _, unbroken = run(lambda: train(STOCK, tmp_path / "unbroken", 6))
    run(lambda: train(STOCK, tmp_path / "mixed", 2, save_total_limit=2))
    run(lambda: train(Trainer, tmp_path / "mixed", 4, True, save_total_limit=2))
    assert names(tmp_path / "mixed") == ["checkpoint-3", "checkpoint-4"]
    assert names(tmp_path / "mixed/checkpoint-4") == [
        MANIFEST,
        *names(tmp_path / "unbroken/checkpoint-4"),
    ]
    assert run(lambda: train(STOCK, tmp_path / "mixed", 6, True)) == (4, unbroken)


@pytest.mark.parametrize(
    ("writer", "damage"),
    [
        (Trainer, lambda folder: (folder / "optimizer.pt").unlink()),
        (Trainer, lambda folder: jobs.flip_a_tensors_bit(folder / "optimizer.pt")),
        (Trainer, lambda folder: os.truncate(folder / "model.safetensors", 1000)),
        (STOCK, lambda folder: (folder / "rng_state.pth").unlink()),
        (STOCK, lambda folder: os.truncate(folder / "trainer_state.json", 0)),
    ],
)
def test_a_damaged_newest_folder_is_passed_over_with_a_warning(writer, damage, tmp_path):
    run(lambda: train(writer, tmp_path, 2))
    newest = tmp_path / "checkpoint-2"
    damage(newest)
    (step, _), warned = forked(lambda: train(Trainer, tmp_path, 2, str(newest)))
    assert step == 1
    assert str(newest) in warned
    assert run(lambda: train(Trainer, tmp_path, 3, True))[0] == 2


def test_the_best_checkpoint_is_kept_and_named_as_the_stock_class_does(tmp_path):
    def outcome(kind):
        class Scored(kind):
            def evaluate(self, *arguments, **options):
                return {"eval_loss": abs(self.state.global_step - 2)}

        folder = tmp_path / kind.__module__
        best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        _, weights = run(lambda: train(Scored, folder, 5, save_total_limit=2, **best))
        states = [json.loads(path.read_text()) for path in folder.glob("*/trainer_state.json")]
        named = [os.path.relpath(state["best_model_checkpoint"], folder) for state in states]
        return weights, names(folder), named

    ours = outcome(Trainer)
    assert ours[1:] == (["checkpoint-2", "checkpoint-5"], ["checkpoint-2"] * 2)
    assert ours == outcome(STOCK)


def test_an_earlier_runs_higher_steps_are_warned_of_and_not_deleted(tmp_path):
    run(lambda: train(Trainer, tmp_path, 5, save_total_limit=1))
    _, warned = forked(lambda: train(Trainer, tmp_path, 2, save_total_limit=1))
    assert "checkpoint-5 is from an earlier run" in warned
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-5"]


def test_it_goes_before_a_subclass_and_keeps_what_that_writes(tmp_path):
    class Theirs(STOCK):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Path(self.args.output_dir, "checkpoint-1").mkdir(exist_ok=True)
            Path(self.args.output_dir, "checkpoint-1", "extra.txt").write_text("kept")

    class Mine(Trainer, Theirs):
        pass

    run(lambda: train(Mine, tmp_path, 1))
    assert {"extra.txt", "optimizer.pt", MANIFEST} < set(names(tmp_path / "checkpoint-1"))


def test_what_would_bypass_it_is_refused(tmp_path):
    class Elsewhere(STOCK):
        def _save_checkpoint(self, model, trial):
            self.save_model(f"{self.args.output_dir}/elsewhere")

    class Mine(Trainer, Elsewhere):
        pass

    assert "chooses its own folder" in run(lambda: train(Mine, tmp_path, 1))
    assert "save_on_each_node" in run(lambda: train(Trainer, tmp_path, 1, save_on_each_node=True))


def test_two_ranks_publish_one_folder_and_resume_to_the_same_bits(tmp_path):
    def together(kind, folder, stop_at, resume=None):
        def rank_of(rank):
            jobs.as_under_torchrun(rank)
            return train(kind, tmp_path / folder, stop_at, resume, save_total_limit=2)

        return call_group(2, rank_of, jobs.LIMIT_S)

    unbroken = together(STOCK, "unbroken", 6)[0][1]
    together(Trainer, "resumed", 3)
    (tmp_path / "resumed/checkpoint-3/rng_state_1.pth").unlink()
    assert together(Trainer, "resumed", 6, True) == [(2, unbroken)] * 2
    assert names(tmp_path / "resumed") == ["checkpoint-5", "checkpoint-6"]
