"""Shows a run's progress, as bars on a terminal and as plain lines in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column

from durabench.runs.watcher import Watcher


class ProgressBars(Watcher):
    """Shows a bar for each stage of a run."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task_title = ""
        self._tasks_begun = 0

    def stage(self, title: str, tasks: int) -> None:
        self.finish()
        self._progress.add_task(title, total=tasks, doing="")
        self._tasks_begun = 0

    def task(self, title: str) -> None:
        stage = self._progress.tasks[-1]
        self._task_title = title
        self._progress.update(stage.id, completed=self._tasks_begun, doing=title, refresh=True)
        self._tasks_begun += 1
        if self._progress.disable:
            line = f"{stage.description} {self._tasks_begun}/{stage.total}: {title}"
            self._progress.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def states(self, done: int, planned: int) -> None:
        doing = f"{done}/{planned} {self._task_title}"
        self._progress.update(self._progress.task_ids[-1], doing=doing, refresh=True)

    def finish(self) -> None:
        """Mark the last task of the present stage as done."""
        for stage in self._progress.task_ids[-1:]:
            self._progress.update(stage, completed=self._tasks_begun, doing="", refresh=True)


@contextmanager
def bars() -> Iterator[ProgressBars]:
    """Show progress on standard error for the length of the block."""
    console = Console(stderr=True, emoji=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn(
            "{task.fields[doing]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
    )
    # Automatic refresh is off because it uses a thread. That is unsafe in a process that forks, and
    # its redrawing would add to the time of a save.
    progress = Progress(
        *columns, console=console, auto_refresh=False, expand=True, disable=not console.is_terminal
    )
    with progress:
        watcher = ProgressBars(progress)
        yield watcher
        watcher.finish()
