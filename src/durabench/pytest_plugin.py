"""What installing durabench adds to pytest: the flags of bench/, and a fixture for crash tests.

Every pytest run in the environment loads this, so it imports nothing heavy until it is used.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from durabench.runs.request import Request


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("durabench")
    for name, metavar, text in (
        ("size", "SIZE", "The bank's size, as in 2GiB."),
        ("workload", "NAME|FILE", "The workload to run; matrix by default."),
        ("rounds", "N", "The timed saves of each strategy."),
        ("out", "FILE|DIR/", "The result file, or a directory for a new one; results/ by default."),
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

    An unknown fails it too, as when ``budget`` or ``max_states`` cuts a search short. Without
    ``directory``, the saver alone is judged, and no storage. It stops at the first state that fails.
    ``faults`` takes the names that ``--fault`` does, ``"all"`` among them.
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
        budget: str | float | None = None,
        max_states: int | None = None,
        timeout: str | float | None = None,
        fail_fast: bool = True,
    ) -> None:
        __tracebackhide__ = True
        from durabench.records.errors import BadInputError
        from durabench.runs.request import Request

        if max_states is not None and max_states < 1:
            raise BadInputError("max_states must be at least 1. Leave it out to set no limit.")
        request = Request(
            directories=[str(directory)] if directory else [],
            faults=[faults] if isinstance(faults, str) else faults,
            size=size,
            engine=engine,
            budget=_as_time(budget),
            max_states=max_states,
            timeout=_as_time(timeout),
            fail_fast=fail_fast,
        )
        out = next(results)
        _crash(strategy, request, out)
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


def _as_time(value: str | float | None) -> str | None:
    """Return a time as a flag would give it. A number is taken for seconds."""
    return f"{value:f}s" if isinstance(value, int | float) else value


def _crash(strategy: type | str, request: "Request", out: Path) -> None:
    from durabench.runs.execute import execute
    from durabench.runs.planning import plan_crash
    from durabench.runs.progress_log import ProgressLog
    from durabench.strategies.user import class_spec

    classes = []
    if isinstance(strategy, str):
        request = replace(request, strategies=[strategy])
    else:
        classes.append(class_spec(f"{strategy.__module__}:{strategy.__qualname__}", strategy))
    execute(plan_crash(request, classes, scratch=out.parent), out, ProgressLog())
