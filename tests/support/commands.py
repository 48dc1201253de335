"""Runs durabench as a user would, and reads back what it recorded."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from durabench.records.result_reader import read_result
from durabench.records.schema import Outcome
from durabench.records.verdicts import worst

ROOT = Path(__file__).resolve().parents[2]
DURABENCH = [sys.executable, "-m", "durabench"]
UNSURVEYED = [sys.executable, "-m", "unsurveyed"]
# The one power kept is to read: the interpreter or the checkout may be under root's home.
_AS_NOBODY = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def environment(**more):
    paths = os.pathsep.join([str(ROOT / "tests/support"), str(ROOT / "workloads")])
    return os.environ | {"PYTHONPATH": paths, "COLUMNS": "200"} | more


def durabench(*arguments, cwd, unprivileged=False, surveyed=True, timeout_s=280, **variables):
    prefix = _AS_NOBODY if unprivileged and os.geteuid() == 0 else []
    if prefix:
        variables["HOME"] = str(cwd)
    return subprocess.run(
        [*prefix, *(DURABENCH if surveyed else UNSURVEYED), *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )


@contextmanager
def public_directory(parent=None):
    """One that a user without privileges can reach and write in."""
    path = Path(tempfile.mkdtemp(prefix="durabench-test-", dir=parent))
    path.chmod(0o777)
    try:
        yield path
    finally:
        shutil.rmtree(path)


def each(flag, *values):
    return [word for value in values for word in (flag, value)]


def records(path, kind):
    return [record for record in read_result(path) if isinstance(record, kind)]


def outcomes(path, strategy, fault):
    found = records(path, Outcome)
    return [o for o in found if o.strategy == strategy and o.fault == fault]


def verdict(path, strategy, fault):
    return worst(outcome.verdict for outcome in outcomes(path, strategy, fault))
