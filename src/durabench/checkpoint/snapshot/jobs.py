"""A job, and the loop that runs it with a snapshot after each epoch."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from torch import Tensor

from durabench.checkpoint.format import trees
from durabench.checkpoint.snapshot.managers import BaseSnapshotManager
from durabench.checkpoint.snapshot.states import NodeState

_Step = Callable[[NodeState], object]
_LONE_NODE = "local"
_IN_PLACE = "durabench/in-place"


class Job:
    """One node's work: an ``init`` step, and an ``epoch`` step that repeats until a stop signal.

    Each step is called with ``state``, a dict that it changes in place. A stop signal is the name
    of an entry in the state, or a function of the state. The job stops when any signal is true.

    A resumed job skips ``init``. So pass a module, an optimizer or anything else with
    ``state_dict`` and ``load_state_dict`` in ``state``, and it is saved and restored through those
    methods. A tensor passed there is restored in place, since an optimizer or a model may hold it
    too.
    """

    def __init__(
        self,
        init: _Step,
        epoch: _Step,
        stop_signals: Iterable[str | _Step] | str | _Step = (),
        state: Mapping[str, Any] | None = None,
    ) -> None:
        lone = isinstance(stop_signals, str) or not isinstance(stop_signals, Iterable)
        self._signals: list[Any] = [stop_signals] if lone else [*stop_signals]  # type: ignore[misc]
        for step in (init, epoch, *(s for s in self._signals if not isinstance(s, str))):
            if not callable(step):
                raise TypeError(f"A job's steps must be functions of its state, unlike {step!r}.")
        self._init = init
        self._epoch = epoch
        self.state: NodeState = dict(state or {})
        self._objects = {name for name, value in self.state.items() if _keeps_state(value)}
        self._given = dict(trees.tensors(self.state))

    def _stopped(self) -> bool:
        for name in self._signals:
            if isinstance(name, str) and name not in self.state:
                raise KeyError(f"The stop signal {name!r} is not in the state. Set it in init.")
        return any(self.state[s] if isinstance(s, str) else s(self.state) for s in self._signals)

    def _to_save(self) -> NodeState:
        saved = {k: v.state_dict() if k in self._objects else v for k, v in self.state.items()}
        # Record which given tensors are still in the state. One that a step has replaced must not be
        # overwritten by a restore.
        held = [at for at, tensor in trees.tensors(self.state) if tensor is self._given.get(at)]
        return saved | {_IN_PLACE: held} if held else saved

    def _restore(self, saved: NodeState) -> None:
        if missing := sorted(self._objects - saved.keys()):
            raise KeyError(f"The snapshot has nothing for the job's {', '.join(missing)}.")
        tensors = dict(trees.tensors(saved))
        for place in self._given.keys() & saved.pop(_IN_PLACE, ()):
            _fill(self._given[place], tensors[place], place)
            trees.replace(saved, place, self._given[place])
        for name in self._objects:
            self.state[name].load_state_dict(saved[name])
            saved[name] = self.state[name]
        self.state.clear()
        self.state.update(saved)


def _fill(target: Tensor, saved: Tensor, place: trees.TreePath) -> None:
    if (target.dtype, target.shape) != (saved.dtype, saved.shape):
        raise ValueError(
            f"The job's {trees.name(place)} is {target.dtype} {list(target.shape)}, but the "
            f"snapshot's is {saved.dtype} {list(saved.shape)}."
        )
    target.detach().copy_(saved.detach())


def _keeps_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class JobRunner:
    """Runs ``job``: one ``Job``, or a dict of them by node for a ``MultiNodeSnapshotManager``."""

    def __init__(
        self,
        job: Job | Mapping[str, Job],
        manager: BaseSnapshotManager,
        resume_from_epoch: int | Literal["latest"] | None = None,
    ) -> None:
        if isinstance(resume_from_epoch, str) and resume_from_epoch != "latest":
            raise ValueError(f'Resume from a number, "latest" or None, not {resume_from_epoch!r}.')
        self._manager = manager
        self._epochs = manager._epochs
        self._resume_from = resume_from_epoch
        only_node = self._epochs.names.only_node
        if only_node and not isinstance(job, Job):
            raise TypeError("A SnapshotManager keeps one Job. Use a MultiNodeSnapshotManager.")
        self._jobs = {only_node or _LONE_NODE: job} if isinstance(job, Job) else dict(job)

    def run(self) -> int:
        """Run until any node's stop signal is set, and return the number of the last epoch."""
        if not self._any(lambda job: bool(job._signals)):
            raise ValueError("The job has no stop signal, so it would never end. Give it one.")
        with self._manager:
            epoch = self._start()
            # The signals are checked after a resume too, so a job that had finished runs no further.
            while not (epoch and self._any(Job._stopped)):
                epoch += 1
                self._step_and_save(epoch, lambda job: job._epoch(job.state))
        return epoch

    __call__ = run

    def _start(self) -> int:
        """Restore the epoch to resume from, or else run and save ``init`` as epoch 0. Return the epoch."""
        found = None
        if self._resume_from == "latest":
            found = self._epochs.load_latest(self._jobs, None)
        elif self._resume_from is not None:
            found = self._resume_from, self._epochs.load(self._resume_from, self._jobs, None)
        elif any(self._manager.epochs()):
            warnings.warn(
                f"Starting afresh over the snapshots in {self._epochs.names.place}. "
                'To carry on from them, pass resume_from_epoch="latest".',
                stacklevel=3,
            )
        if found is None:
            self._step_and_save(0, lambda job: job._init(job.state))
            return 0
        epoch, saved = found
        self._epochs.ranks.on_each(lambda: self._restore(saved))
        return epoch

    def _restore(self, saved: Mapping[str, NodeState]) -> None:
        for node, job in self._jobs.items():
            job._restore(saved[node])

    def _step_and_save(self, epoch: int, step: Callable[[Job], object]) -> None:
        states: dict[str, NodeState] = {}

        def work() -> None:
            for job in self._jobs.values():
                step(job)
            states.update({node: job._to_save() for node, job in self._jobs.items()})

        self._epochs.ranks.on_each(work)
        self._epochs.save(epoch, states)

    def _any(self, test: Callable[[Job], bool]) -> bool:
        """Return whether the test holds for any job on any rank."""
        return any(self._epochs.ranks.on_each(lambda: any(map(test, self._jobs.values()))))
