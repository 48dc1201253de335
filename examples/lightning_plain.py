"""Trains a small classifier with Lightning, and resumes from its last checkpoint if it has one."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    def training_step(self, batch, index):
        points, labels = batch
        return nn.functional.cross_entropy(self.layers(points), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(0)
points = torch.randn(32, 16)
batches = DataLoader(TensorDataset(points, (points.sum(1) > 0).long()), batch_size=16, shuffle=True)
trainer = lightning.Trainer(
    max_epochs=3,
    callbacks=[ModelCheckpoint("checkpoints", save_last=True)],
    accelerator="cpu",
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), batches, ckpt_path="last")
