"""Runs a subject again and again on one site, each time in a directory that no client has seen."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from durabench.engines.live.attempt import Attempt, CallId, PausedCall, Strike, attempt
from durabench.engines.live.runner import Aim, aims_at
from durabench.storage.mounts.site import Site
from durabench.subjects.subject import Subject
from durabench.system.linux.cache import flush_tree
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.selection import CHANGES, Selection

#: It makes the fault while the writer waits at a call, or with ``None`` at the end of its run. It sets
#: ``Attempt.point``, and has lost the client by the time that it returns.
Blow = Callable[[Attempt, PausedCall | None], None]
_POLL_S = 0.02


@dataclass
class Rehearsal:
    """A run with no fault."""

    run: Attempt
    #: For each call, how many requests that change files the client sent before the next call.
    changes: list[int] = field(default_factory=list)
    #: Before each call, and after the last, the files that held bytes which were not flushed.
    unflushed: list[frozenset[str]] = field(default_factory=lambda: [frozenset()])
    #: How many times the writer printed.
    prints: int = 0

    def count_print(self) -> None:
        self.prints += 1


def _unflushed_after(call: FileCall, before: frozenset[str]) -> frozenset[str]:
    path = call.paths[0]
    inside = {name for name in before if Path(name).is_relative_to(path)}
    if call.action in ("write", "resize") and not call.synchronous:
        return before | {path}
    if call.action == "flush":
        return frozenset() if call.flushes_everything else before - {path}
    if call.action == "delete":
        return before - {path}
    if call.action in ("rename", "link"):
        moved = {call.paths[-1] + name.removeprefix(path) for name in inside}
        gone = inside if call.action == "rename" else set()
        return before - gone - {call.paths[-1]} | moved
    return before


class SiteRuns:
    """The runs of one search."""

    def __init__(self, subject: Subject, site: Site, keeps_unflushed: bool) -> None:
        self.subject, self.site, self.keeps_unflushed = subject, site, keeps_unflushed
        #: The files that held unflushed bytes when the last run was struck.
        self.unflushed: frozenset[str] = frozenset()
        self._folders = (site.root / f"run-{number}" for number in itertools.count())

    def rehearse(self) -> Rehearsal:
        service, rehearsals = self.site.service, []

        def follow(run: Attempt) -> None:
            rehearsal, counts = Rehearsal(run), list[int]()
            rehearsals.append(rehearsal)
            run.writer.before_output = rehearsal.count_print
            for paused in run.calls():
                count = service.changes_sent() if service else 0
                unflushed = _unflushed_after(paused.call, rehearsal.unflushed[-1])
                run.release(paused)
                if len(run.passed) > len(counts):
                    counts.append(count)
                    rehearsal.unflushed.append(unflushed)
            counts.append(service.changes_sent() if service else 0)
            rehearsal.changes = [after - before for before, after in itertools.pairwise(counts)]

        with self._run(follow, Selection(bypasses=True), explained=True):
            return rehearsals[-1]

    @contextmanager
    def struck(
        self, blow: Blow, wanted: PausedCall | None, calls: list[PausedCall], at_print: int = 0
    ) -> Iterator[Attempt]:
        """Yield a run that met ``blow`` at one of the rehearsal's ``calls``, or else at its end.

        With ``at_print``, the end comes as the writer prints for that time, if it does.
        Its directory shows what a fresh client finds. If the run missed that call, it has no ``point``.
        """
        aims: Sequence[Aim | None] = [None]
        if wanted:
            aims = aims_at(wanted, calls, every_write=self.keeps_unflushed)
        for tries, aim in enumerate(aims, start=1):
            follow = partial(
                self._up_to, call=aim.id if aim else None, blow=blow, at_print=at_print
            )
            with self._run(follow, aim.selection if aim else CHANGES) as run:
                if run.point:
                    self.site.resume(run.directory)
                if run.point or run.writer.failure or tries == len(aims):
                    yield run
                    return

    def _up_to(self, run: Attempt, call: CallId | None, blow: Blow, at_print: int) -> None:
        self.unflushed, prints = frozenset(), itertools.count(1)
        printed_bytes = math.inf

        def before_output() -> None:
            nonlocal printed_bytes
            if next(prints) == at_print:
                printed_bytes = len(run.writer.output)
                blow(run, None)

        run.writer.before_output = before_output
        # A print that was held while the fault struck still counts, as if it had come just before.
        while not (run.writer.finished or len(run.writer.output) > printed_bytes):
            if not (paused := run.poll(_POLL_S)):
                continue
            if paused.id == call:
                blow(run, paused)
                return
            self.unflushed = _unflushed_after(paused.call, self.unflushed)
            run.release(paused)
        if not (call or run.point or run.writer.failure):
            blow(run, None)

    @contextmanager
    def _run(
        self, strike: Strike, selection: Selection, explained: bool = False
    ) -> Iterator[Attempt]:
        folder = next(self._folders)
        folder.mkdir(parents=True)
        yield attempt(
            self.subject,
            folder,
            strike,
            selection=selection,
            prepare=self._prepare,
            explained=explained,
        )
        # A power cut can leave an object that cannot be deleted. The site removes what it can later.
        with suppress(OSError):
            self.site.discard(folder)

    def _prepare(self, directory: Path) -> None:
        self.subject.prepare(directory)
        flush_tree(directory)
        self.site.settle()
