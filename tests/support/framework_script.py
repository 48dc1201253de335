"""A training script whose checkpoints a library writes. The first argument names the library."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, TensorDataset

import durabench

library = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
# The workers block on their pipes while the script trains, and must not be taken for savers.
batches = DataLoader(TensorDataset(torch.randn(6, 4)), num_workers=1)
step, saving = 0, None


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


if library == "dcp" and (found := sorted(Path().glob("step-*/.metadata"))):
    dcp.load(loaded := state(), checkpoint_id=found[-1].parent)
elif library == "durabench" and os.path.exists("last.pt"):
    loaded = durabench.load("last.pt")
else:
    loaded = state()
set_state_dict(
    model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
)
step = loaded["step"]

with durabench.BackgroundSaver() as saver:
    for number, (points,) in enumerate(batches):
        if number < step:
            continue
        optimizer.zero_grad()
        model(points).square().mean().backward()
        optimizer.step()
        step += 1
        if step % 2:
            continue
        if library == "durabench":
            saver.save(state(), "last.pt")
            continue
        if saving:
            saving.result()
        saving = dcp.async_save(state(), checkpoint_id=f"step-{step}")
if saving:
    saving.result()
