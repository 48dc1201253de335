"""Real servers and their clients, started as ``--fs`` starts them."""

import os
from contextlib import contextmanager

import pytest

from durabench.records.sizes import MIB
from durabench.storage.mounts.served import Served
from durabench.storage.mounts.service import ServiceSettings
from durabench.storage.mounts.table import obstacle_of, parse_service
from durabench.system.scratch.folders import scratch_folder
from tests.support.searches import directory


def require_service(text):
    """In CI a machine that cannot run it fails, since a skip would pass unnoticed."""
    spec = parse_service(text)
    if obstacle := obstacle_of(spec.kind):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(obstacle))
    return spec


@contextmanager
def served(text, parent, room_bytes=64 * MIB):
    spec = require_service(text)
    with (
        scratch_folder(parent) as folder,
        spec.kind.start(ServiceSettings(folder, spec.options, room_bytes, True)) as service,
    ):
        yield service


def served_storage(text, parent):
    return Served.on(directory(parent), require_service(text))
