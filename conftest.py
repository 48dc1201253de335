"""Plain ``pytest`` runs tests/, and ``pytest --benchmark-only`` runs bench/.

This is here and not in pyproject.toml because pytest takes the value of ``--durabench-dir DIR`` for a
place to look for its settings, and then finds none.
"""

from pathlib import Path

ROOT = Path(__file__).parent


def pytest_addoption(parser, pluginmanager):
    # pyproject.toml sets this for the tests. The benchmarks run without the plugin that defines it.
    if not pluginmanager.hasplugin("timeout"):
        parser.addini("timeout", "Has no effect unless pytest-timeout is installed.")


def _unwanted_folder(config):
    return ROOT / ("tests" if config.getoption("benchmark_only", False) else "bench")


def pytest_configure(config):
    config.addinivalue_line("markers", "targets: a long benchmark of a speed target; -m targets")
    # pytest never ignores a folder of ``testpaths``, and tests/ imports more than the benchmarks need.
    if config.args_source is config.ArgsSource.TESTPATHS:
        config.args = [path for path in config.args if ROOT / path != _unwanted_folder(config)]


def pytest_ignore_collect(collection_path, config):
    # Without its settings pytest searches the whole checkout, and would take crash_test.py for a test.
    return collection_path in (_unwanted_folder(config), ROOT / "src") or None


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if not item.path.is_relative_to(ROOT / "bench"):
            return True
        asked = "targets" in config.option.markexpr or not item.get_closest_marker("targets")
        return asked and config.getoption("benchmark_only", False)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
