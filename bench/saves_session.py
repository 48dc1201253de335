"""Keeps the result file of one ``pytest --benchmark-only``, and makes pytest's own files agree with it.

Left alone, pytest and pytest-benchmark describe only the tests that went well. The JSON leaves out a
benchmark that raised, neither the JSON nor the JUnit file shows that a run was interrupted, and an
earlier run's JSON stays in place if nothing was timed. A CI server would take each of those for a pass.
"""

import json
import signal
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest
from pytest_benchmark.stats import Stats

from durabench.cli.running import mention_recordings
from durabench.records.errors import BadInputError
from durabench.records.result_reader import read_result
from durabench.records.result_writer import check_result_path, result_file, result_path, set_aside
from durabench.records.schema import FORMAT_NAME, End, Note
from durabench.report.render.junit import stable_target_names
from durabench.runs.outline import outline
from durabench.runs.planning import plan_run
from durabench.runs.request import Request
from durabench.runs.stepwise import StepwiseRun
from durabench.storage.image import hide_mounts_of

ONE_BY_ONE = Note(
    message="pytest ran each strategy's rounds together, so a slow minute can fall on one alone.",
    remedy="To settle a close ranking, use durabench run, which interleaves them.",
)
_NOT_FINISHED = "The run was interrupted before this benchmark had finished."


class SavesSession:
    """A pytest plugin that holds the plan of test_saves.py, and knows how much of it has been done."""

    def __init__(self, config):
        self._config, self._option = config, config.option
        self._path = result_path("bench", self._option.durabench_out)
        self._open_result = ExitStack()
        self._began = self._interrupted = self._json_written = False
        #: The selected tests that have not run to their end, by their ids.
        self._unfinished = {}
        #: The JSON's entries for the candidates that have no times to show.
        self._untimed = []

    @cached_property
    def _plan(self):
        option, rounds = self._option, self._option.durabench_rounds
        try:
            if rounds is not None and not (rounds.isdecimal() and int(rounds)):
                raise BadInputError("--durabench-rounds takes a whole number from 1 up.")
            if option.collectonly:
                check_result_path(self._path)
            elif moved := set_aside(self._path):
                self._config.add_cleanup(lambda: print(moved))
            request = Request(
                directories=option.durabench_dir,
                workload=option.durabench_workload or "matrix",
                size=option.durabench_size,
                rounds=rounds and int(rounds),
            )
            plan = plan_run(request, may_adapt=False)
        except BadInputError as error:
            raise pytest.Collector.CollectError(f"durabench: {error}") from None
        return replace(plan, command="bench", notes=(*plan.notes, ONE_BY_ONE))

    @cached_property
    def candidates(self):
        """The candidates, by names that stay the same when the checkout moves."""
        places = stable_target_names({s.target.name: s.target for s in self._plan.storages})
        return {
            f"{c.strategy.name}-{c.strategy.format}-{places[c.storage.target.name]}": c
            for c in self._plan.strategy_candidates
        }

    @cached_property
    def _selected_plan(self):
        """What pytest has deselected was not wanted."""
        names = (item.callspec.params["candidate"] for item in self._unfinished.values())
        return replace(self._plan, candidates=tuple(self.candidates[name] for name in names))

    @cached_property
    def _run(self):
        """The run, whose result file is made when the first test asks for it."""
        plan = self._selected_plan
        hide_mounts_of(plan.storages)
        writer = self._open_result.enter_context(result_file(self._path, plan.header()))
        self._began = True
        self._config.add_cleanup(self._name_files)
        return StepwiseRun(plan, writer)

    def _name_files(self):
        print(f"durabench results: {self._path}")
        mention_recordings(self._path)

    @contextmanager
    def benchmarking(self, item, benchmark):
        """Yield the run, turned to this test's candidate. Fail the test if it has no times to show."""
        run, failure = self._run, "It stopped early, on an error or an interruption."
        try:
            run.begin(self.candidates[item.callspec.params["candidate"]])
            yield run
            del self._unfinished[item.nodeid]
            benchmark.extra_info.update(run.extra_info())
            failure = run.failure()
        finally:
            if failure:
                self._untimed.append(_untimed_entry(benchmark, failure))
                _withdraw(benchmark)
        if failure:
            pytest.fail(failure, pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session):
        saves = (item for item in session.items if "saves" in item.fixturenames)
        self._unfinished = {item.nodeid: item for item in saves}
        if self._option.collectonly:
            return
        # pytest replaces these files only at its end, which a killed run never reaches.
        for name in (self._option.benchmark_json, getattr(self._option, "xmlpath", None)):
            if name and Path(name).is_file():
                Path(name).write_bytes(b"")
        # A CI server cancels a job with SIGTERM, which then cleans up and reports as Ctrl-C does.
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)

    def pytest_report_collectionfinish(self):
        lines = outline(self._selected_plan) if self._unfinished else []
        # The outline says that rounds are interleaved, which they are not here.
        return [f"{title}: {text}" for title, text in lines if title != "Rounds"]

    def pytest_keyboard_interrupt(self, excinfo):
        """Report each unfinished test as an error, or the JUnit file would hold only passes."""
        # This is how pytest stops after errors in collection, which it has reported already.
        if isinstance(excinfo.value, pytest.Session.Interrupted):
            return
        self._interrupted = True
        for name in self._unfinished or ["bench::finished"]:
            location = (name.partition("::")[0], None, name.partition("::")[2])
            report = pytest.TestReport(name, location, {}, "failed", _NOT_FINISHED, "setup")
            self._config.hook.pytest_runtest_logreport(report=report)

    def pytest_benchmark_update_json(self, output_json):
        self._json_written = True
        output_json["benchmarks"] += self._untimed
        if not self._began:
            return
        self._close_result()
        records = read_result(self._path)
        output_json[FORMAT_NAME] = [record.model_dump(mode="json") for record in records]
        if not (isinstance(records[-1], End) and records[-1].status == "complete"):
            # The first release reads only each benchmark's own records, and takes them for a whole run.
            for entry in output_json["benchmarks"]:
                entry["extra_info"].pop(FORMAT_NAME, None)

    def pytest_sessionfinish(self):
        self._close_result()
        if self._option.benchmark_json and not (self._json_written or self._option.collectonly):
            self._write_json_without_times()

    def _close_result(self):
        """End the result file, which says that the run was complete only if every test finished."""
        with suppress(KeyboardInterrupt, pytest.fail.Exception), self._open_result:
            if self._unfinished:
                raise KeyboardInterrupt if self._interrupted else pytest.fail.Exception

    def _write_json_without_times(self):
        """pytest-benchmark writes no file if nothing was timed, so this one has its hooks make it."""
        config, hook = self._config, self._config.hook
        document = hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=[],
            include_data=True,
            machine_info=hook.pytest_benchmark_generate_machine_info(config=config),
            commit_info=hook.pytest_benchmark_generate_commit_info(config=config),
        )
        self.pytest_benchmark_update_json(document)
        Path(self._option.benchmark_json).write_text(json.dumps(document, indent=4))


def _withdraw(benchmark):
    """Take a benchmark out of the table and the JSON, since a save that failed is no timing."""
    benchmark.has_error = benchmark.skipped = True
    if benchmark.stats is not None:
        benchmark.stats.stats.data.clear()


def _untimed_entry(benchmark, failure):
    """Return an entry of no rounds. Its name differs, so that no comparison takes it for a fast save."""
    return {
        "group": "failed",
        "name": f"{benchmark.name} (failed)",
        "fullname": f"{benchmark.fullname} (failed)",
        "params": benchmark.params,
        "param": benchmark.param,
        "extra_info": {**benchmark.extra_info, "failure": failure},
        "options": {},
        "stats": dict.fromkeys([*Stats.fields, "iterations"], 0) | {"outliers": "0;0", "data": []},
    }
