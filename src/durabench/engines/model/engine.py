"""The model engine."""

import os
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from durabench.engines.budget import Share
from durabench.engines.costs import Cost, Pace
from durabench.engines.engine import Examine, PlannedState, Rebuilt, Recording, T, obstacle_from
from durabench.engines.model import lanes, plans, recording, replay, wording
from durabench.engines.model.promises import Promises
from durabench.engines.model.runs import RecordedRun, check_available, recorded
from durabench.engines.model.shrinking import Shrinker
from durabench.engines.model.states import ModelledState, fingerprint, tree
from durabench.records.errors import UntestableError
from durabench.records.schema import Outcome
from durabench.records.sizes import MIB, format_size
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.facts import free_bytes
from durabench.storage.storage import Storage
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject

_PLANNERS = {Fault.KILL: plans.kills, Fault.POWER_CUT: plans.power_cuts}
#: It holds a copy of every byte that the run wrote, one crash state, and the next save on that state.
_DIRECTORIES_ON_DISK = 3
#: That comes to about this many saves, for a subject that keeps two.
_SAVES_ON_DISK = 8
#: A plan has hundreds of optional states. So many are tried by default, and more if they are cheap.
_USUAL_STATES, _SMALL_RUN_STATES, _SMALL_RUN_BYTES = 80, 400, MIB
_CUTS_PER_CALL = 2


class ModelEngine:
    """Derives crash states from one recorded run. What it finds may happen on any filesystem."""

    name = EngineName.MODEL
    faults = tuple(_PLANNERS)
    summary = "kills and power cuts as any filesystem may leave them"

    def obstacle(self, storage: Storage, size_bytes: int) -> UntestableError | None:
        needed_bytes = _SAVES_ON_DISK * size_bytes
        if needed_bytes > free_bytes(storage.directory):
            reason = f"The model engine needs {format_size(needed_bytes)} of space."
            return UntestableError(reason, "Free that much, or try a smaller size.")
        return obstacle_from(check_available)

    def cost(self, fault: Fault, pace: Pace) -> Cost:
        # Each write can be torn by a kill. A power cut can also lose any change in several ways.
        optional = pace.writes if fault is Fault.KILL else _CUTS_PER_CALL * pace.calls
        required = pace.other_calls * (1 if fault is Fault.KILL else _CUTS_PER_CALL)
        return Cost(pace.writing_s, required, optional, pace.judging_s, _USUAL_STATES)

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        def one_recording(scratch: Path) -> Generator[Recording, None, None]:
            with recorded(subject, scratch) as run:
                yield _ModelledStates(run, subject, fault, seed).recording

        with (
            storage.fresh(_DIRECTORIES_ON_DISK * subject.room_bytes) as scratch,
            closing(one_recording(scratch)) as recordings,
        ):
            yield from examine(recordings)

    def rebuild(
        self, outcome: Outcome, recordings: Path, scratch: Path
    ) -> AbstractContextManager[Rebuilt]:
        return replay.rebuilt(outcome, recordings, scratch)


class _ModelledStates:
    """The crash states of one recorded run under one fault."""

    def __init__(self, run: RecordedRun, subject: Subject, fault: Fault, seed: int) -> None:
        self._run, self._fault = run, fault
        self._stored = False
        self._promises = Promises(run.verbatim, subject)
        plan = _PLANNERS[fault](run.history, self._promises, seed)
        moments = (state.cut for state, required in plan.states.items() if required)
        shrinker = Shrinker(run.history, self._promises, moments)
        self._simpler = shrinker.kills if fault is Fault.KILL else shrinker.power_cuts
        data_bytes = os.fstat(run.data.fileno()).st_size
        usual_states = _SMALL_RUN_STATES if data_bytes < _SMALL_RUN_BYTES else _USUAL_STATES
        scratch = run.root.parent
        # A lane is a mount of its own, and no file can be renamed or linked from one mount to another.
        has_lanes = not run.history.trace.crosses_root and lanes.available(scratch)
        self.recording = Recording(
            [self._planned(state, required) for state, required in plan.states.items()],
            planned=len(plan.states) + plan.unplanned,
            required=sum(plan.states.values()) + plan.unplanned,
            events=wording.events(run.history.trace),
            name=f"model-{fault}",
            share=Share(usual_states=usual_states),
            shared_copy_bytes=data_bytes,
            bound=plan.bound,
            same=plan.same,
            lane=partial(lanes.lane, scratch) if has_lanes else None,
        )

    def _planned(self, state: ModelledState, required: bool = False) -> PlannedState:
        return PlannedState(
            partial(self._opened, state), required, lambda: map(self._planned, self._simpler(state))
        )

    @contextmanager
    def _opened(self, state: ModelledState) -> Iterator[CrashState]:
        history = self._run.history
        items = tree(history, state)
        yield CrashState(
            self._run.build(items),
            self._promises.output(state.cut),
            wording.point(history, state, killed=self._fault is Fault.KILL),
            state.cut - history.trace.start,
            digest=fingerprint(items),
            keep=partial(self._keep, state),
        )

    def _keep(self, state: ModelledState, folder: Path, search_name: str) -> dict[str, JsonValue]:
        name = f"{search_name}-{self.recording.name}.trace"
        if not self._stored:
            recording.save(self._run.history.trace, self._run.data, folder, name)
            self._stored = True
        return replay.locator(name, state)
