"""Progress bars on a terminal, and plain lines in a log."""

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


class Bars(Watcher):
    """Shows a bar for each stage of a run."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._title = ""
        self._begun = 0

    def stage(self, title: str, tasks: int) -> None:
        self.finish()
        self._progress.add_task(title, total=tasks, doing="")
        self._begun = 0

    def task(self, title: str) -> None:
        stage = self._progress.tasks[-1]
        self._title = title
        self._progress.update(stage.id, completed=self._begun, doing=title, refresh=True)
        self._begun += 1
        if self._progress.disable:
            line = f"{stage.description} {self._begun}/{stage.total}: {title}"
            self._progress.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def states(self, done: int, planned: int) -> None:
        doing = f"{done}/{planned} {self._title}"
        self._progress.update(self._progress.task_ids[-1], doing=doing, refresh=True)

    def finish(self) -> None:
        for stage in self._progress.task_ids[-1:]:
            self._progress.update(stage, completed=self._begun, doing="", refresh=True)


@contextmanager
def bars() -> Iterator[Bars]:
    console = Console(stderr=True, emoji=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn(
            "{task.fields[doing]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
    )
    # No thread redraws it: this process forks, and a redraw would be timed with a save.
    progress = Progress(
        *columns, console=console, auto_refresh=False, expand=True, disable=not console.is_terminal
    )
    with progress:
        watcher = Bars(progress)
        yield watcher
        watcher.finish()
