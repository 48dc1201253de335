"""Each strategy of a workload on each target: timed until durable, verified, and crashed.

A test fails if its strategy does not work with no fault at all. What it loses under a fault is a finding.
"""

from contextlib import ExitStack
from functools import partial

import pytest


def pytest_generate_tests(metafunc):
    if saves := metafunc.config.pluginmanager.get_plugin("durabench-saves"):
        metafunc.parametrize("candidate", list(saves.candidates))


@pytest.fixture(autouse=True)
def stable_names(benchmark, record_xml_attribute):
    """Keep the checkout's path out of the names by which a CI server follows a test.

    pytest names tests from its root directory, which moves up if ``--durabench-dir DIR`` lies outside it.
    """
    benchmark.fullname = f"bench/test_saves.py::{benchmark.name}"
    record_xml_attribute("classname", "bench.test_saves")


@pytest.mark.filterwarnings("ignore:record_xml_attribute is")
# A strategy that fails its control run is never timed, and its failure already says so.
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_save(benchmark, request, saves, candidate):
    target = saves.candidates[candidate].storage.target
    benchmark.group = f"until durable, on {target.name} ({target.filesystem})"
    with saves.benchmarking(request.node, benchmark) as run:
        # pedantic skips its teardown on an error, so the stack holds what must be undone.
        with ExitStack() as cleanup:
            if not run.candidate.skip_reason:
                prime, verify = partial(run.prime, cleanup), partial(run.verify, cleanup)
                benchmark.pedantic(run.save, setup=prime, teardown=verify, rounds=run.rounds)
        run.crash()
