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
    """Fails the test unless a strategy is safe, as ``durabench crash`` would judge it.

    An unknown fails it too. Without ``directory``, the saver alone is judged, and no storage.
    """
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
        faults = [faults] if isinstance(faults, str) else faults
        out = next(results)
        _crash(strategy, faults, size, engine, directory, out)
        require_safe(out)

    return check


def require_safe(path: Path) -> None:
    """Fail the test unless the result file shows safety. Either way, show what its verdicts rest on."""
    __tracebackhide__ = True
    from durabench.records.cells import Level
    from durabench.report.load.results import load_results
    from durabench.report.render.terminal import as_text, recovery_summary

    results = load_results([path])
    summary = as_text(recovery_summary(results))
    if results.safety.level is not Level.SAFE:
        pytest.fail(f"Not shown to be crash-safe.\n\n{summary}", pytrace=False)
    print(summary)


def _crash(
    strategy: type | str,
    faults: Sequence[str],
    size: str,
    engine: str | None,
    directory: Path | None,
    out: Path,
) -> None:
    from durabench.runs.execute import execute
    from durabench.runs.planning import plan_crash
    from durabench.runs.request import Request
    from durabench.strategies.user import class_spec

    names, classes = [], []
    if isinstance(strategy, str):
        names.append(strategy)
    else:
        classes.append(class_spec(f"{strategy.__module__}:{strategy.__qualname__}", strategy))
    directories = [str(directory)] if directory else []
    request = Request(directories, strategies=names, faults=faults, size=size, engine=engine)
    execute(plan_crash(request, classes, scratch=out.parent), out)
