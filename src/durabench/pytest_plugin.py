"""What installing durabench adds to pytest: the flags of bench/, and a fixture for crash tests.

Every pytest run in the environment loads this, so it imports nothing heavy until it is used.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("durabench")
    for name, metavar, text in (
        ("size", "SIZE", "The bank's size, as in 2GiB."),
        ("workload", "NAME|FILE", "The workload to run; matrix by default."),
        ("rounds", "N", "The timed saves of each strategy."),
        ("out", "FILE", "The result file; by default in results/."),
    ):
        group.addoption(f"--durabench-{name}", metavar=metavar, help=f"For bench/. {text}")
    group.addoption(
        "--durabench-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="For bench/. A directory on the storage under test; repeatable. By default, here.",
    )


@pytest.fixture
def assert_crash_safe(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., None]:
    """Fails the test unless every crash state of a strategy is intact. Untested is a failure too."""
    folder = tmp_path_factory.mktemp("durabench")
    results = (folder / f"crash-{n}.jsonl" for n in itertools.count(1))

    def check(
        strategy: type | str,
        *,
        faults: Sequence[str] = (),
        size: str = "4MiB",
        engine: str | None = None,
        directory: Path | None = None,
    ) -> None:
        __tracebackhide__ = True
        path = next(results)
        faults = [faults] if isinstance(faults, str) else faults
        if _crash(strategy, directory or folder, path, faults, size, engine):
            pytest.fail(f"Not shown to be crash-safe.\n\n{_summary(path)}", pytrace=False)

    return check


def _crash(
    strategy: type | str,
    directory: Path,
    out: Path,
    faults: Sequence[str],
    size: str,
    engine: str | None,
) -> int:
    from durabench.runs.execution import execute, started, status_of
    from durabench.runs.planning import Request, plan_crash
    from durabench.strategies.user import class_spec

    names = [strategy] if isinstance(strategy, str) else []
    classes = [] if isinstance(strategy, str) else [class_spec(strategy.__name__, strategy)]
    request = Request([str(directory)], strategies=names, faults=faults, size=size, engine=engine)
    with started(plan_crash(request, classes), out) as session:
        execute(session)
    return status_of(session)


def _summary(path: Path) -> str:
    from rich.console import Console

    from durabench.report.load.results import load_results
    from durabench.report.render.terminal import recovery_summary

    console = Console(width=100, color_system=None)
    with console.capture() as capture:
        console.print(recovery_summary(load_results([path])))
    return capture.get()
