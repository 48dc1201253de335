"""Sorts a writer's calls into the cases that a search tries, the most telling ones first.

A *run of like calls* is a thread's reads, or its writes, of one file from one line of the user's code,
with no call between them other than reads and writes, and no output of an audited program. A few of its
calls stand for all of them.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from durabench.engines.live.attempt import PausedCall
from durabench.system.syscalls.calls import FileCall

#: The parts of a name that vary: those that ``tempfile`` makes up, hashes and ids, and numbers.
_VARYING = re.compile(r"tmp[a-z0-9_]{8}|[0-9a-f]{8}(?:-?[0-9a-f]{4,})*|[0-9]+")
#: So many further calls of each run are tried if there is time.
_SPARE_CALLS = 8


class Role(Enum):
    """Where a call lies in its run of like calls. One that is in no run counts as a first."""

    FIRST = auto()
    MIDDLE = auto()
    LAST = auto()
    SPARE = auto()


@dataclass(frozen=True)
class Case:
    """One call of the rehearsal, at which a fault may strike."""

    at: PausedCall
    role: Role
    #: Which rank makes the call, and what it does to which paths, with their varying parts masked.
    #: One rank's call never stands for another's, since ranks may run different code.
    kind: Hashable
    #: The kind of its thread's last change in this save. It tells, say, one flush from another.
    follows: Hashable
    #: How many cases of its kind and role come before it in its save.
    repeat: int
    #: A call after the last acknowledgement races the writer's end, and may not recur.
    certain: bool

    @property
    def stands_for_its_run(self) -> bool:
        """Whether a crash there leaves none of a run of writes, or is the one that leaves some."""
        return self.role in (Role.FIRST, Role.LAST) or (
            self.role is Role.MIDDLE and not self.repeat
        )

    def comes_earlier(self, other: "Case") -> bool:
        """Whether ``other`` is this very case in an earlier save."""
        same = (other.kind, other.role, other.repeat) == (self.kind, self.role, self.repeat)
        return same and other.at.save < self.at.save


def kind_of(call: FileCall) -> Hashable:
    return (call.action, call.transfers, *(_VARYING.sub("#", path) for path in call.paths))


def cases_of(calls: list[PausedCall], seed: int) -> list[Case]:
    """Return the cases among all of a rehearsal's calls: save by save, and in each rank by rank.

    Only the cases of one rank are in the order of time. Ranks race each other, so if the order in
    which their calls arrived counted, the same seed would choose other calls in each run.
    """
    calls = sorted(calls, key=lambda paused: (paused.save, paused.id.rank or 0))
    roles = _roles(calls, random.Random(seed))
    last_save = max([1, *(paused.save for paused in calls)])
    last_changes: dict[Hashable, Hashable] = {}
    repeats: Counter[Hashable] = Counter()
    cases = []
    for paused in calls:
        if not (role := roles.get(paused.position)):
            continue
        call, kind = paused.call, (paused.id.rank, kind_of(paused.call))
        thread, like = (paused.save, call.notification.thread_id), (paused.save, kind, role)
        certain = paused.saves_ended < last_save
        cases.append(Case(paused, role, kind, last_changes.get(thread), repeats[like], certain))
        repeats[like] += 1
        if call.action not in ("read", "write"):
            last_changes[thread] = kind
    return cases


def earlier_cases(case: Case, cases: list[Case]) -> list[Case]:
    """Return the like cases before this one, for a writer whose saves cannot be told apart."""
    like = (other for other in cases if (other.kind, other.role) == (case.kind, case.role))
    return [other for other in like if other.at.position < case.at.position]


def likeliest_first(cases: list[Case], seed: int) -> list[Case]:
    """Order the cases by how likely a fault there is to lose data.

    Every kind of call has its turn before any is repeated within a save. Later saves come first,
    because only they delete an old checkpoint.
    """
    shuffled = random.Random(seed).sample(cases, len(cases))
    return sorted(
        shuffled,
        key=lambda case: (
            case.role is Role.SPARE,
            case.repeat > 1,
            -case.at.save,
            case.at.call.action == "read",
            case.at.call.action == "write",
        ),
    )


def _roles(calls: list[PausedCall], chance: random.Random) -> dict[int, Role]:
    """Return the role of each call that is a case, by its position."""
    runs: dict[Hashable, list[int]] = defaultdict(list)
    other_calls: Counter[int] = Counter()
    for paused in calls:
        call, source = paused.call, paused.source
        thread = call.notification.thread_id
        other_calls[thread] += not call.transfers
        line = (source.file, source.line) if source else None
        save = (paused.save, paused.progress.printed_bytes)
        like = (thread, other_calls[thread], save, call.action, call.paths, line)
        runs[like if call.transfers else paused.position].append(paused.position)
    roles: dict[int, Role] = {}
    for first, *others in runs.values():
        inner = chance.sample(others[:-1], min(len(others[:-1]), 1 + _SPARE_CALLS))
        roles |= dict.fromkeys(inner[1:], Role.SPARE) | dict.fromkeys(inner[:1], Role.MIDDLE)
        roles |= dict.fromkeys(others[-1:], Role.LAST) | {first: Role.FIRST}
    return roles
