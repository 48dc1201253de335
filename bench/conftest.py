"""The flags of ``pytest --benchmark-only``, as fixtures."""

import pytest

from durabench.records.errors import BadInputError
from durabench.records.sizes import parse_size
from durabench.runs.targets import find_directories


def pytest_configure(config):
    if config.getoption("benchmark_only", False):
        # This imports torch, which plain pytest has no need to wait for.
        from bench.saves_session import SavesSession

        config.pluginmanager.register(SavesSession(config), "durabench-saves")


def pytest_collection_modifyitems(items):
    # A benchmark's length depends on the disk, and every wait in it has a bound of its own.
    for item in items:
        if "benchmark" in item.fixturenames and item.config.pluginmanager.hasplugin("timeout"):
            item.add_marker(pytest.mark.timeout(0))


@pytest.fixture(scope="session")
def saves(pytestconfig):
    return pytestconfig.pluginmanager.get_plugin("durabench-saves")


@pytest.fixture(scope="session")
def durabench_dirs(pytestconfig):
    try:
        return [
            found.directory for found in find_directories(pytestconfig.getoption("durabench_dir"))
        ]
    except BadInputError as error:
        pytest.exit(str(error), 2)


@pytest.fixture(scope="session")
def durabench_size_bytes(pytestconfig):
    size = pytestconfig.getoption("durabench_size")
    try:
        return parse_size(size) if size else None
    except BadInputError as error:
        pytest.exit(str(error), 2)
