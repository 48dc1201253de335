"""A small training script that is safe as it stands. Each word in its arguments changes one thing."""

import contextlib
import copy
import os
import random
import shutil
import sys
import threading
import time
from pathlib import Path

import torch

folder, ways = Path(sys.argv[1]), set(sys.argv[2:])
STEPS, EVERY = 11 if "runs-on" in ways else 9, 6 if "once" in ways else 3


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def save(state):
    path = folder / ("last.pt" if "in-place" in ways else f"step-{state['step']}.pt")
    if "in-place" in ways:
        torch.save(state, path)
        return
    if "background" in ways:
        time.sleep(0.05)
    torch.save(state, folder / "next.tmp")
    flush(folder / "next.tmp")
    os.replace(folder / "next.tmp", path)
    if "background" in ways:
        time.sleep(0.05)
    if "no-dirsync" not in ways:
        flush(folder)


def poll():
    while True:
        time.sleep(0.01)


if "unseeded" not in ways:
    torch.manual_seed(0)
random.seed(hash("order of a set") if "hashes" in ways else 0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
folder.mkdir(exist_ok=True)
flush(folder.parent)
if "final" in ways and (folder / "final.pt").exists():
    sys.exit()
if "wipes" in ways:
    shutil.rmtree(folder)
if "monitor" in ways:
    threading.Thread(target=poll, daemon=True).start()

if "warms-up" in ways:
    model(torch.ones(4)).backward()
    optimizer.step()

step, saver = 0, None
found = sorted(folder.glob("step-*.pt" if "in-place" not in ways else "last.pt"))
for path in [] if "never-loads" in ways else found[:1] if "oldest" in ways else found[-1:]:
    with contextlib.suppress(*([Exception] if "forgiving" in ways else [])):
        state = torch.load(path)
        model.load_state_dict(state["model"])
        if "no-optimizer" not in ways:
            optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["torch"])
        if "no-random" not in ways:
            random.setstate(state["python"])
        step = state["step"]

while step < STEPS:
    optimizer.zero_grad()
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    # It never reaches the weights, so only the saved random state can show that it was lost.
    print("step", step := step + 1, random.random())
    if "exports" in ways:
        torch.save(model.state_dict(), folder / "weights.pt")
    if step % EVERY or "never-saves" in ways or ("at-the-end" in ways and step < STEPS):
        continue
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "step": step,
        "saved_at": time.time(),
        "saved_in": os.getcwd(),
    }
    if "background" not in ways:
        save(state)
        continue
    if saver:
        saver.join()
    saver = threading.Thread(
        target=save, args=[state if "no-copy" in ways else copy.deepcopy(state)]
    )
    saver.start()

if "final" in ways:
    torch.save(model.state_dict(), folder / "final.pt")
