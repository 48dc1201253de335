"""Each strategy of a workload on each target: timed until durable, verified, and crashed."""

import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest

from durabench.records.errors import BadInputError
from durabench.records.result_writer import check_result_path, default_result_path, result_file
from durabench.records.schema import Note
from durabench.runs.planning import plan_run
from durabench.runs.request import Request
from durabench.runs.stepwise import StepwiseRun

ONE_BY_ONE = Note(
    message="pytest ran each strategy's rounds together, so a slow minute can fall on one alone.",
    remedy="To settle a close ranking, use durabench run, which interleaves them.",
)


@cache
def planned(config):
    option = config.option
    try:
        rounds = option.durabench_rounds
        if rounds is not None and not (rounds.isdecimal() and int(rounds)):
            raise BadInputError("--durabench-rounds takes a whole number from 1 up.")
        path = Path(option.durabench_out or default_result_path("bench"))
        check_result_path(path)
        request = Request(
            directories=option.durabench_dir,
            workload=option.durabench_workload or "matrix",
            size=option.durabench_size,
            rounds=rounds and int(rounds),
        )
        plan = plan_run(request)
    except BadInputError as error:
        raise pytest.Collector.CollectError(f"durabench: {error}") from None
    return replace(plan, command="bench", notes=(*plan.notes, ONE_BY_ONE)), path


def pytest_generate_tests(metafunc):
    if metafunc.config.option.benchmark_only:
        plan, _ = planned(metafunc.config)
        candidates = plan.strategy_candidates
        names = [
            f"{c.strategy.name}-{c.strategy.format}-{c.storage.target.name}" for c in candidates
        ]
        metafunc.parametrize("candidate", candidates, ids=names)


@pytest.fixture(scope="module")
def unfinished(request):
    """The candidates that were selected and have not run to their end, by their test's id."""
    items = (item for item in request.session.items if item.path == request.path)
    return {item.nodeid: item.callspec.params["candidate"] for item in items}


@pytest.fixture(scope="module")
def run(pytestconfig, unfinished):
    plan, path = planned(pytestconfig)
    for note in plan.notes[:-1]:
        warnings.warn(f"{note.message} {note.remedy}", stacklevel=1)
    pytestconfig.add_cleanup(lambda: print(f"durabench results: {path}"))
    # What pytest has deselected was not wanted.
    plan = replace(plan, candidates=tuple(unfinished.values()))
    with suppress(KeyboardInterrupt), result_file(path, plan.header()) as writer:
        yield StepwiseRun(plan, writer)
        # pytest tears a fixture down in the same way after Ctrl-C or an error.
        if unfinished:
            raise KeyboardInterrupt


def test_save(benchmark, request, run, unfinished, candidate):
    target = candidate.storage.target
    benchmark.group = f"until durable, on {target.name} ({target.filesystem})"
    run.begin(candidate)
    skip_reason = run.candidate.skip_reason
    # pedantic skips its teardown on an error, so the stack holds what must be undone.
    with ExitStack() as cleanup:
        if not skip_reason:
            prime, verify = partial(run.prime, cleanup), partial(run.verify, cleanup)
            benchmark.pedantic(run.save, setup=prime, teardown=verify, rounds=run.rounds)
    run.crash()
    benchmark.extra_info.update(run.extra_info())
    del unfinished[request.node.nodeid]
    if skip_reason:
        pytest.skip(f"{skip_reason.verdict}: {skip_reason.detail}")
    assert len(run.timings) == run.rounds, "a timed save did not load back"
