"""Runs one search in this process, and picks its findings apart."""

import math
from contextlib import closing

from durabench.engines.block.engine import BlockEngine
from durabench.engines.budget import Budget
from durabench.engines.search import PlannedSearch, StatesTried, search
from durabench.records.schema import Outcome, Target, Trial
from durabench.records.sizes import MIB
from durabench.records.verdicts import Fault, worst
from durabench.storage.directory import Directory
from durabench.storage.filesystems import parse_filesystem
from durabench.storage.image import Image
from durabench.subjects.subject import Progress


class SmallSubject:
    """What every subject of the tests has in common. A subclass prepares, runs and judges."""

    timeout_s = 30.0
    size_bytes = MIB
    room_bytes = 4 * MIB

    def progress(self, output):
        return Progress.of(output)


def directory(path):
    return Directory(path.resolve(), Target(name="t", filesystem="ext4"))


def limited(states=None, seconds=None):
    return Budget(states or math.inf, math.inf if seconds is None else seconds)


def planned(engine, subject, fault, storage, budget=None, seed=0):
    cell = storage.cell("s", "", subject.size_bytes)
    return PlannedSearch(engine, subject, fault, storage, cell, budget or Budget(), seed)


def planned_cuts(subject, filesystem, scratch, budget=None, seed=0):
    image = Image.on(directory(scratch), parse_filesystem(filesystem))
    return planned(BlockEngine(), subject, Fault.POWER_CUT, image, budget, seed)


def found_by(planned_search, until=None, progress=lambda tried, planned: None, **more):
    """The records of a search, or those up to the first outcome with the verdict ``until``."""
    found = []
    with closing(search(planned_search, **more)) as findings:
        for finding in findings:
            if isinstance(finding, StatesTried):
                progress(finding.tried, finding.planned)
                continue
            found.append(finding)
            if isinstance(finding, Outcome) and finding.verdict is until:
                break
    return found


def outcomes(found):
    return [finding for finding in found if isinstance(finding, Outcome)]


def trials(found):
    return [finding for finding in found if isinstance(finding, Trial)]


def verdict(found):
    return worst(outcome.verdict for outcome in outcomes(found))
