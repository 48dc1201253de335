"""Watches a training script from inside, through the hooks that torch calls around each optimizer step.

A deterministic script that silently starts again from nothing still ends with the right bits. Only the
steps that it repeats give it away. So the probe counts steps, and prints a line whenever the script
has *finished* a checkpoint. That line is the acknowledgement, and takes three things:

- The folder's files hold the weights of some step, and the optimizer's state if it has any.
- The script has gone on to a later step, or has ended with no error.
- No other thread or process of the script is at work, so no save can still be in flight.

Real steps are slow beside a save, and a test's are fast. So the probe lets background work overlap one
step, and then waits for it. Otherwise the script might end before its first save was finished.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from durabench.banks.real.stored import bits
from durabench.subjects.training.background import Background
from durabench.subjects.training.values import Files, Values, candidates_in, digest_of, values_in

_LINE = b"[durabench] step %d is saved\n"
_LINES = re.compile(rb"^\[durabench\] step ([0-9]+) is saved\r?$", re.MULTILINE)


def saved_step(output: bytes) -> int:
    """Return the last step whose checkpoint was finished when the probe had printed this, or 0."""
    return max(map(int, _LINES.findall(output)), default=0)


class _Mark(NamedTuple):
    """The digests by which a checkpoint of one step is known."""

    step: int
    weights: frozenset[int]
    #: The optimizer's tensors that this step changed. An export of the weights alone has none of them.
    state: frozenset[int]

    def is_in(self, digests: set[int]) -> bool:
        return self.weights <= digests and not (self.state and self.state.isdisjoint(digests))


class _SeenFile(NamedTuple):
    """One version of a file, with the number of steps that had been made when it was first seen."""

    version: tuple[int, ...]
    values: Values
    step: int


@dataclass
class Findings:
    """What the probe knows when the script has ended."""

    #: A digest of the weights after each step.
    trail: list[int] = field(default_factory=list)
    #: The steps whose checkpoints were finished while the script still had steps to make.
    saved_on_the_way: list[int] = field(default_factory=list)
    #: The step of the newest checkpoint.
    last_saved: int = 0
    #: The files of the newest checkpoint, and any that were written after it.
    last_checkpoint: Files = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return len(self.trail)

    def resumed_step(self, rerun: "Findings") -> int:
        """Return the step of this run from which another run went on, or 0 if it did them all again."""
        if rerun.steps >= self.steps:
            return 0
        return self.steps - rerun.steps + self._first_steps_alike(rerun)

    def weights_difference(self, rerun: "Findings") -> str:
        """Say so if another run ended with other weights. No file shows that of steps after the last save."""
        trained_on = rerun.steps > self._first_steps_alike(rerun)
        if trained_on and rerun.trail[-1:] != self.trail[-1:]:
            return "the weights differ after the last step"
        return ""

    def _first_steps_alike(self, rerun: "Findings") -> int:
        """Some scripts make a few steps at every start, as to warm up, and only then load."""
        alike = (ours == theirs for ours, theirs in zip(self.trail, rerun.trail, strict=False))
        return sum(takewhile(bool, alike))


def _digests(tensors: Iterable[object]) -> frozenset[int]:
    dense = (t for t in tensors if isinstance(t, torch.Tensor) and t.layout is torch.strided)
    whole = (getattr(tensor, "to_local", tensor.detach)() for tensor in dense if tensor.numel())
    return frozenset(digest_of(bits(tensor.detach().cpu().contiguous())) for tensor in whole)


class StepCounter:
    """Counts the optimizer steps of this process. It is all the probe that a judge's run needs."""

    def __init__(self) -> None:
        self.findings = Findings()
        #: The weights that the last step changed, and their digests right after it.
        self._trained: list[torch.Tensor] = []
        self._weights = frozenset[int]()
        register_optimizer_step_post_hook(self._after_any_step)

    def finish(self) -> None:
        """Call this once the script has ended with no error."""

    def _after_any_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        groups = optimizer.param_groups
        trained = [w for group in groups for w in group["params"] if w.grad is not None]
        # torch.distributed.checkpoint makes an empty step, to give the optimizer a state to load into.
        if all(group.get("lr") == 0 for group in groups) and not any(w.grad.any() for w in trained):
            return
        self._trained, self._weights = trained, _digests(trained)
        self.findings.trail.append(hash(self._weights))
        self._after_step(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


class Probe(StepCounter):
    """Also prints each acknowledgement. With ``stops``, it ends the process after the first."""

    def __init__(self, directory: Path, pattern: str, output: int, stops: bool = False) -> None:
        super().__init__()
        self._directory, self._pattern, self._output = directory, pattern, output
        self._stops, self._pid = stops, os.getpid()
        self._background, self._was_busy = Background(directory), False
        self._marks: list[_Mark] = []
        self._marked: set[tuple[frozenset[int], frozenset[int]]] = set()
        self._files: dict[str, _SeenFile] = {}
        self._saved_step = 0
        #: The digests of each optimizer's state after its last step.
        self._states: dict[int, frozenset[int]] = {}
        register_optimizer_step_pre_hook(self._before_step)

    def finish(self) -> None:
        # A daemon thread would die with the script, so it gets no time to finish a save.
        self._background.wait_for_processes()
        if newest := self._read(self._versions()):
            self._acknowledge(newest)
            self.findings.last_saved = newest.step
            self.findings.last_checkpoint = self._files_since(newest)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        held = (each.values() for each in optimizer.state.values() if isinstance(each, dict))
        state = _digests(value for values in held for value in values if getattr(value, "ndim", 0))
        changed = state - self._states.get(id(optimizer), frozenset())
        self._states[id(optimizer)] = state
        self._mark(self._weights, changed)

    def _mark(self, weights: frozenset[int], state: frozenset[int]) -> None:
        """Of steps that leave the same values, a checkpoint counts as the first's."""
        if weights and (weights, state) not in self._marked:
            self._marked.add((weights, state))
            self._marks.append(_Mark(self.findings.steps, weights, state))

    def _before_step(self, *_: object) -> None:
        if os.getpid() != self._pid:
            return
        if self._was_busy:
            self._background.wait()
        self._was_busy = self._background.seems_busy()
        known = {name: file.version for name, file in self._files.items()}
        if self._was_busy or (versions := self._versions()) == known:
            return
        self._was_busy = not self._background.is_idle()
        if not self._was_busy and self._acknowledge(self._read(versions)):
            self.findings.saved_on_the_way.append(self._saved_step)
            if self._stops:
                os._exit(0)

    def _versions(self) -> dict[str, tuple[int, ...]]:
        versions: dict[str, tuple[int, ...]] = {}
        for name in candidates_in(self._directory, self._pattern):
            with suppress(OSError):
                status = os.stat(self._directory / name)
                versions[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return versions

    def _read(self, versions: dict[str, tuple[int, ...]]) -> _Mark | None:
        """Read the files that have changed, and return the newest mark that the folder holds."""
        earlier, self._files = self._files, {}
        for name, version in versions.items():
            if (file := earlier.get(name)) is None or file.version != version:
                file = _SeenFile(version, values_in(self._directory / name), self.findings.steps)
            self._files[name] = file
        if self._marks and self._marks[-1].step == self.findings.steps:
            # The script may have changed the weights since the step, as by clipping them.
            self._mark(_digests(self._trained), self._marks[-1].state)
        held = {digest for file in self._files.values() for digest in file.values.values()}
        return next((mark for mark in reversed(self._marks) if mark.is_in(held)), None)

    def _acknowledge(self, mark: _Mark | None) -> bool:
        if mark is None or mark.step <= self._saved_step:
            return False
        self._saved_step = mark.step
        os.write(self._output, _LINE % mark.step)
        return True

    def _files_since(self, newest: _Mark) -> Files:
        """Return the files written since a step, less any that have only an older step's weights."""
        files = {}
        for name, file in self._files.items():
            digests = set(file.values.values())
            is_older = not newest.weights <= digests and any(
                mark.weights <= digests and not mark.weights.isdisjoint(digests - newest.weights)
                for mark in self._marks
                if mark.step < newest.step
            )
            if file.values and file.step >= newest.step and not is_older:
                files[name] = file.values
        return files
