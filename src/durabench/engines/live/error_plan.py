"""Chooses which calls of a rehearsal to fail, and with which errors."""

import errno
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from durabench.engines.live.attempt import PausedCall
from durabench.engines.live.points import Case, Role, likeliest_first
from durabench.system.syscalls.arguments import CREATING_OPEN
from durabench.system.syscalls.calls import FileCall

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
#: The full disks are tried early, after this many single errors.
_ERRORS_BEFORE_FULL_DISK = 2


@dataclass(frozen=True)
class PlannedError:
    """One call to fail, as it was seen in the rehearsal."""

    case: Case
    error_number: int
    required: bool
    #: The error comes again for the rest of the save, whenever the saver repeats the call. A lack of
    #: space fails every write too.
    lasting: bool = False
    #: With 1, the run ends with the save that the error struck. With 2, it goes on to the next
    #: acknowledgement, and with ``None`` to its end.
    saves_judged: int | None = None


def errors_of(call: FileCall) -> tuple[int, ...]:
    """Return the errors that the call can really give, on a local disk or on NFS."""
    if not call.can_fail:
        return ()
    if call.notification.syscall.family == "open":
        return (
            *(NO_SPACE if call.flags & CREATING_OPEN else ()),
            errno.EIO,
            errno.EMFILE,
            errno.ESTALE,
        )
    if call.action in ("read", "delete"):
        return (errno.EIO, errno.ESTALE)
    return (errno.ENOSPC, errno.EIO, errno.EDQUOT, errno.ESTALE)


def can_be_failed(paused: PausedCall) -> bool:
    """Return whether the call is among those that a search fails.

    Python hides an error in listing a folder in some versions and raises it in others. A loader
    cannot be held to either, so only a save's listings are failed.
    """
    if paused.call.lists and not paused.progress.saves_begun:
        return False
    return bool(paused.save and paused.progress.in_focus and errors_of(paused.call))


def plan_errors(cases: list[Case], seed: int, saves_known: bool = True) -> list[PlannedError]:
    """Return one error for each case, and every error for each kind. The others are optional.

    Every error goes to a call of the last save. Where saves are not known, it goes to the last call.
    """
    bound = [case for case in cases if case.certain and case.role is Role.FIRST]
    # Where a save makes a kind of call many times, the job goes on only after the first and the last.
    last_repeats = {(case.at.save, case.kind): case.repeat for case in bound}
    examples: dict[Hashable, Case] = {}
    for case in sorted(bound if saves_known else bound[::-1], key=lambda case: -case.at.save):
        examples.setdefault(_kind_in_context(case), case)
    bound += _last_writes(cases)
    required = {case.at.position for case in bound}
    turns: Counter[Hashable] = Counter()
    firsts, others = [], []
    for number, case in enumerate(likeliest_first(cases, seed)):
        errors = errors_of(case.at.call)
        # The errors take turns among the calls of a kind, and the kinds start with different ones.
        turn = turns.setdefault(case.kind, number % 2) % len(errors)
        turns[case.kind] += 1
        is_example = examples.get(_kind_in_context(case)) is case
        outer = case.repeat in (0, last_repeats.get((case.at.save, case.kind)))
        goes_on = is_example or (case.role is Role.FIRST and outer)
        first = PlannedError(case, errors[turn], case.at.position in required)
        firsts.append(first if goes_on else replace(first, saves_judged=1))
        others += [
            PlannedError(case, error, required=is_example, saves_judged=2)
            for error in errors[turn + 1 :] + errors[:turn]
        ]
    full_disks = [error for writes in _writes_by_rank(cases) for error in _full_disks(writes)]
    firsts[_ERRORS_BEFORE_FULL_DISK:_ERRORS_BEFORE_FULL_DISK] = full_disks
    return firsts + others


def simpler_errors(error: PlannedError, cases: list[Case]) -> Iterator[PlannedError]:
    """Yield the same error in each earlier save, and then a single error in place of a lasting one."""
    for case in filter(error.case.comes_earlier, cases):
        if error.error_number in errors_of(case.at.call):
            yield replace(error, case=case)
    if error.lasting:
        yield replace(error, lasting=False)


def _kind_in_context(case: Case) -> Hashable:
    """Tell like calls apart by what they follow, as the flushes after a rename and after a deletion."""
    return (case.kind, case.follows if case.at.call.action == "flush" else None)


def _last_writes(cases: list[Case]) -> list[Case]:
    """Return each save's last write to each file. It often comes from a buffer, as the file is closed."""
    return [
        last
        for writes in _writes_by_rank(cases)
        for last in {(case.at.save, case.at.call.paths): case for case in writes}.values()
    ]


def _writes_by_rank(cases: list[Case]) -> Iterable[list[Case]]:
    writes: dict[int | None, list[Case]] = defaultdict(list)
    for case in cases:
        if case.certain and case.at.call.action == "write":
            writes[case.at.id.rank].append(case)
    return writes.values()


def _full_disks(writes: list[Case]) -> Iterator[PlannedError]:
    """Fill the disk in a rank's last save, and in its first, where the fewest old checkpoints can go."""
    for save in dict.fromkeys(case.at.save for case in writes[-1:] + writes[:1]):
        of_save = [case for case in writes if case.at.save == save]
        longest = max(reversed(of_save), key=lambda case: case.at.call.size_bytes or 0)
        yield PlannedError(longest, errno.ENOSPC, required=True, lasting=True, saves_judged=2)
        # After the last write, no call would tell of it.
        yield PlannedError(of_save[-1], errno.EDQUOT, required=True, lasting=True, saves_judged=1)
