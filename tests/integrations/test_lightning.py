"""The durable ``ModelCheckpoint`` in real Lightning runs."""

import importlib
import os
import resource
import signal

import pytest
import torch

from durabench.system.processes.groups import call_group
from tests.integrations import jobs
from tests.integrations.jobs import forked, names, run

pl = pytest.importorskip("lightning.pytorch")
ModelCheckpoint = importlib.import_module("durabench.integrations.lightning").ModelCheckpoint
importlib.import_module("torch._dynamo")
STOCK = pl.callbacks.ModelCheckpoint


def fit(callbacks, epochs, package=pl, validate=False, data=jobs.batches, resume="last", **options):
    """Return the step from which the run resumed, and its final weights."""

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = jobs.Network()
            self.first_step = None

        def on_train_start(self):
            self.first_step = self.global_step

        def training_step(self, batch, index):
            return self.network(*batch)

        def validation_step(self, batch, index):
            self.log_dict({"score": abs(self.current_epoch - 1.1), "val/loss": 1.0})

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    batches, module = data(), Module()
    trainer = package.Trainer(
        callbacks=callbacks,
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    validation = torch.utils.data.DataLoader([0]) if validate else None
    trainer.fit(module, batches, validation, ckpt_path=resume)
    return module.first_step, jobs.weights(module)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"save_last": True}, {}),
        ({"save_last": "link"}, {"validate": True}),
        ({"save_last": True, "every_n_train_steps": 4}, {}),
        ({"every_n_train_steps": 4}, {"validate": True}),
    ],
)
def test_a_resumed_run_ends_bit_for_bit_the_same(settings, options, tmp_path):
    def train(callback, folder, epochs):
        return run(lambda: fit([callback(tmp_path / folder, **settings)], epochs, **options))

    _, unbroken = train(STOCK, "unbroken", 3)
    train(ModelCheckpoint, "ours", 1)
    assert train(ModelCheckpoint, "ours", 3) == (4, unbroken)
    assert "last-v1.ckpt" not in names(tmp_path / "ours")
    train(STOCK, "stock", 1)
    assert train(STOCK, "stock", 3) != (4, unbroken)


class ResumableBatches:
    """Like a stateful ``DataLoader``, it draws a seed for each iterator and knows its place."""

    def __init__(self):
        self.batches, self.done = jobs.points().split(2), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        torch.rand(1)
        self.done %= len(self)
        return self.rest()

    def rest(self):
        for batch in self.batches[self.done :]:
            self.done += 1
            yield [batch]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_so_does_one_that_resumes_in_the_middle_of_an_epoch(tmp_path):
    def train(folder, steps):
        callback = ModelCheckpoint(tmp_path / folder, every_n_train_steps=3)
        return run(lambda: fit([callback], 2, data=ResumableBatches, max_steps=steps))

    _, unbroken = train("unbroken", 8)
    train("resumed", 3)
    assert train("resumed", 8) == (3, unbroken)


def test_each_class_resumes_from_the_others_files_and_keeps_the_same_ones(tmp_path):
    def train(callback, folder, epochs):
        saving = callback(tmp_path / folder, monitor="score", save_top_k=2, save_last=True)
        return run(lambda: fit([saving], epochs, validate=True)[0])

    steps = [train(kind, "mixed", n) for n, kind in enumerate([STOCK, ModelCheckpoint, STOCK], 1)]
    train(STOCK, "stock", 3)
    assert steps == [0, 4, 8]
    assert names(tmp_path / "mixed") == names(tmp_path / "stock")


def test_a_damaged_last_file_is_passed_over_with_a_warning(tmp_path):
    def train(callback, epochs):
        return forked(lambda: fit([callback(tmp_path, save_last=True)], epochs)[0])

    train(ModelCheckpoint, 1)
    os.truncate(tmp_path / "last.ckpt", 100)
    assert "Error" in train(STOCK, 2)[0]
    step, warned = train(ModelCheckpoint, 2)
    assert step == 4
    assert "last.ckpt is damaged" in warned
    for path in tmp_path.iterdir():
        jobs.flip_a_tensors_bit(path)
    assert "none can be restored" in train(ModelCheckpoint, 3)[0]


def test_the_link_keeps_its_name_when_a_run_resumes_from_it_by_path(tmp_path):
    def train(epochs, resume):
        callback = ModelCheckpoint(tmp_path, save_last="link")
        return run(lambda: fit([callback], epochs, resume=resume)[0])

    last = tmp_path / "last.ckpt"
    assert [train(1, None), train(2, last), train(3, last)] == [0, 4, 8]


def test_without_save_last_the_highest_step_counts_whatever_its_time_or_folder(tmp_path):
    def train(epochs, **settings):
        callback = ModelCheckpoint(tmp_path, "{epoch}-{val/loss}", save_top_k=-1, **settings)
        return run(lambda: fit([callback], epochs, validate=True)[0])

    train(1, save_last=True)
    train(2)
    os.utime(next(tmp_path.glob("epoch=1*/*")), (0, 0))
    assert train(3) == 8


def test_a_second_callbacks_best_weights_are_not_resumed_from(tmp_path):
    def train(epochs):
        best = ModelCheckpoint(tmp_path / "best", monitor="score", save_weights_only=True)
        callbacks = [ModelCheckpoint(tmp_path / "last", save_last=True), best]
        return run(lambda: fit(callbacks, epochs, validate=True)[0])

    assert [train(1), train(2)] == [0, 4]


def test_a_file_that_is_not_the_callbacks_is_no_checkpoint_to_resume(tmp_path):
    torch.save({}, tmp_path / "pretrained.ckpt")
    assert run(lambda: fit([ModelCheckpoint(tmp_path, save_last=True)], 1)[0]) == 0


@pytest.mark.parametrize("save_last", [True, "link"])
def test_in_the_background_a_failed_save_deletes_nothing(save_last, tmp_path):
    class FillDisk(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    def train(epochs, *more):
        callbacks = [ModelCheckpoint(tmp_path, save_last=save_last), *more]
        return run(lambda: fit(callbacks, epochs, plugins=[pl.plugins.AsyncCheckpointIO()])[0])

    assert train(3) == 0
    assert names(tmp_path) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert "too large" in train(4, FillDisk())
    assert names(tmp_path) == ["epoch=2-step=12.ckpt", "last.ckpt"]
    assert train(4) == 12


def test_a_save_does_not_write_through_an_old_link(tmp_path):
    run(lambda: fit([ModelCheckpoint(tmp_path, save_last="link", save_top_k=-1)], 2))
    run(lambda: fit([ModelCheckpoint(tmp_path, save_last=True, save_top_k=-1)], 3))
    steps = [torch.load(tmp_path / name)["global_step"] for name in names(tmp_path)]
    assert steps == [4, 8, 12, 12]


def test_what_would_bypass_it_is_refused_before_training(tmp_path):
    class OwnIO(pl.plugins.TorchCheckpointIO):
        pass

    class OwnStrategy(pl.strategies.SingleDeviceStrategy):
        save_checkpoint = pl.strategies.FSDPStrategy.save_checkpoint

    ours = ModelCheckpoint(tmp_path)
    linking = STOCK(tmp_path, save_last="link", every_n_epochs=2)
    assert "plugin OwnIO" in run(lambda: fit([ours], 1, plugins=[OwnIO()]))
    assert "OwnStrategy, which saves" in run(lambda: fit([ours], 1, strategy=OwnStrategy()))
    assert "stock ModelCheckpoint" in run(lambda: fit([ours, linking], 1))
    assert "the URL" in run(lambda: fit([ModelCheckpoint("memory://runs")], 1))
    assert names(tmp_path) == []


def test_the_older_package_has_the_same_class(tmp_path):
    def train():
        package = importlib.import_module("pytorch_lightning")
        callback = importlib.import_module("durabench.integrations.pytorch_lightning")
        return [fit([callback.ModelCheckpoint(tmp_path)], n, package)[0] for n in (1, 2)]

    assert run(train) == [0, 4]


def test_two_ranks_each_get_their_own_random_state_back(tmp_path):
    class Reseed(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 0:
                torch.manual_seed(trainer.global_rank)

    def train(folder, epochs):
        def rank_of(rank):
            jobs.as_under_torchrun(rank)
            callbacks = [ModelCheckpoint(tmp_path / folder, save_last="link"), Reseed()]
            return fit(callbacks, epochs, devices=2, strategy="ddp")

        return call_group(2, rank_of, jobs.LIMIT_S)

    unbroken = train("unbroken", 3)[0][1]
    train("resumed", 1)
    assert train("resumed", 3) == [(2, unbroken)] * 2
