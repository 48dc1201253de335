"""Shows a run's progress on standard error, as bars on a terminal and as plain lines in a log."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column

from durabench.runs.progress_log import ProgressLog
from durabench.runs.watcher import Watcher
from durabench.system.processes.waits import TICK_S, on_each_tick


class ProgressBars(ProgressLog):
    """Shows a bar for each stage of a run, with the status beside it."""

    def __init__(self, progress: Progress) -> None:
        write = partial(progress.console.print, markup=False, highlight=False, soft_wrap=True)
        super().__init__(write, quiet_s=TICK_S)
        self._progress = progress

    def stage(self, title: str, tasks: int) -> None:
        self.finish()
        super().stage(title, tasks)
        self._progress.add_task(title, total=tasks, doing="")

    def finish(self) -> None:
        """Mark the last task of the present stage as done."""
        self._draw(self._tasks_begun, "")

    def _show_task(self) -> None:
        self._draw(self._tasks_begun - 1, self._task)

    def _show_status(self) -> None:
        self._draw(self._tasks_begun - 1, f"{self._task}\n{', '.join(self._status())}")

    def _draw(self, completed: int, doing: str) -> None:
        for stage in self._progress.task_ids[-1:]:
            self._progress.update(stage, completed=completed, doing=doing, refresh=True)


@contextmanager
def shown_progress() -> Iterator[Watcher]:
    """Show progress for the length of the block."""
    console = Console(stderr=True, emoji=False)
    if not console.is_terminal:
        yield ProgressLog()
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=10),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[doing]}", markup=False, table_column=Column(ratio=1)),
    )
    # Automatic refresh is off because it uses a thread. That is unsafe in a process that forks, and
    # its redrawing would add to the time of a save.
    with Progress(*columns, console=console, auto_refresh=False, expand=True) as progress:
        watcher = ProgressBars(progress)
        yield watcher
        watcher.finish()


@contextmanager
def while_planning(doing: str) -> Iterator[None]:
    """Say what takes so long, if planning has to run the user's code and that is slow."""
    log = ProgressLog()
    log.part(doing)
    with on_each_tick(log.tick):
        yield
