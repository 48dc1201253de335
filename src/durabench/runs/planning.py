"""From what the user asked for to a plan, refusing at once whatever cannot work."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.shapes import bank_spec, full_size_bytes
from durabench.banks.spec import BankSpec
from durabench.records.errors import BadInputError
from durabench.records.schema import Note
from durabench.records.sizes import GIB, format_size, parse_duration, parse_size
from durabench.records.verdicts import Fault
from durabench.runs import engines, needs
from durabench.runs.places import Place, as_seen_by, directories_of, find_places
from durabench.runs.plan import Plan
from durabench.runs.workloads import ALL_FAULTS, Workload, load_workload, parse_fault
from durabench.storage.facts import warnings
from durabench.storage.filesystems import parse_filesystem
from durabench.strategies.contract import StrategySpec
from durabench.strategies.registry import resolve
from durabench.strategies.sharded import over_ranks
from durabench.strategies.user import check_class
from durabench.subjects.subject import Budget
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.processes.teams import Team
from durabench.system.scratch.folders import clear_leftovers

_DEFAULT_SIZE_BYTES = 2 * GIB
_CRASH_SHAPE = "mixed"
_CRASH_BUDGET_S = 60.0
_RANKS_SLOWDOWN = 4
_IMPORT_LIMIT_S = 120.0
_READ_LIMIT_S = 600.0
_ON_ONE_HOST = Note(
    message="Saves were timed on every host. Faults were made on rank 0's alone, with a process for "
    "each rank and at the crash size."
)


@dataclass(frozen=True)
class Request:
    """The flags of ``run`` and ``crash``, as typed. What is left out comes from the workload."""

    directories: Sequence[str] = ()
    workload: str = "default"
    size: str | None = None
    from_checkpoint: Path | None = None
    strategies: Sequence[str] = ()
    formats: Sequence[str] = ()
    filesystems: Sequence[str] = ()
    faults: Sequence[str] = ()
    engine: str | None = None
    rounds: int | None = None
    seed: int | None = None
    crash_size: str | None = None
    budget: str | None = None
    max_states: int | None = None
    sustain: str | None = None
    timeout: str | None = None
    label: str = ""
    ranks: int | None = None


def plan_run(request: Request, team: Team | None = None) -> Plan:
    """Each of torchrun's ranks plans for itself, and together they come to the same plan."""
    team = team or Team()
    ranks = request.ranks or team.size
    if team.size not in (1, ranks):
        raise BadInputError(f"torchrun started {team.size} ranks, not {ranks}. Drop --ranks.")
    local_ranks = team.local_size if team.size > 1 else ranks
    name, workload = load_workload(request.workload)
    seed = workload.seed if request.seed is None else request.seed
    bank = _bank(request, workload, seed)
    crash_bytes = min(workload.crash_size, max(bank.size_bytes, 4096))
    crash_bytes = parse_size(request.crash_size) if request.crash_size else crash_bytes
    formats = request.formats or workload.formats
    strategies = _strategies(request.strategies or workload.strategies, formats, bank, ranks)
    sustained = [strategy.name for strategy in strategies]
    if not request.strategies and "durable" in sustained:
        sustained = ["durable"]
    # Each state takes longer with ranks, and nothing is known of a user's class.
    budget_s = workload.crash_budget * (_RANKS_SLOWDOWN if ranks > 1 else 1)
    if budget_s and any(strategy.users_own for strategy in strategies):
        budget_s = max(budget_s, _CRASH_BUDGET_S)
    sustain_s = parse_duration(request.sustain) if request.sustain else 0
    places, notes = _places(request.directories, team, ranks)
    images, image_notes = _images(places, request.filesystems or workload.filesystems)
    one_host = local_ranks == ranks
    if not one_host:
        notes.append(_ON_ONE_HOST)
    mountable = [image for image in images if engines.can_mount(image) and one_host]
    plan = Plan(
        command="run",
        workload=name,
        label=request.label,
        seed=seed,
        bank=bank,
        crash_bank=bank_spec(_CRASH_SHAPE, crash_bytes, seed),
        strategies=strategies,
        places=(*places, *mountable),
        cut_places=(*places, *images),
        faults=_faults(request.faults, workload.faults),
        budget=_budget(request, budget_s),
        rounds=request.rounds or workload.rounds,
        kills=workload.kills if one_host else 0,
        ranks=ranks,
        rank=team.rank,
        local_ranks=local_ranks,
        sustained=frozenset(sustained if sustain_s else ()),
        sustain_s=sustain_s,
        timeout_s=_timeout_s(request),
        notes=(*notes, *image_notes),
    )

    def resized(size_bytes: int) -> Plan:
        crash_bank = bank_spec(_CRASH_SHAPE, min(crash_bytes, size_bytes), seed)
        return replace(plan, bank=bank_spec(bank.shape, size_bytes, seed), crash_bank=crash_bank)

    may_shrink = workload.shrink_to_fit and not request.size
    return _fitted(plan, None if bank.source else resized, may_shrink, team)


def plan_crash(request: Request, strategies: Sequence[StrategySpec] = ()) -> Plan:
    """``strategies`` are tested besides those that the request names."""
    if not (request.strategies or strategies):
        raise BadInputError("Name a strategy to crash, as in --strategy rename+fsync+dirsync.")
    seed, ranks = request.seed or 0, request.ranks or 1
    bank = bank_spec(_CRASH_SHAPE, parse_size(request.size or "4MiB"), seed)
    engine = engines.parse_engine(request.engine, bool(request.filesystems))
    named = _strategies(request.strategies, request.formats or ["torch"], bank, ranks)
    faults = _faults(request.faults, engines.FAULTS_OF[engine] if engine else ALL_FAULTS)
    if request.filesystems and Fault.POWER_CUT not in faults:
        raise BadInputError(
            "With crash, --fs is for power cuts. Add --fault power-cut, or drop --fs."
        )
    places, notes = _places(request.directories, Team(), ranks)
    images, _ = _images(places, request.filesystems)
    plan = Plan(
        command="crash",
        label=request.label,
        seed=seed,
        bank=bank,
        crash_bank=bank,
        strategies=(*named, *strategies),
        places=tuple(places),
        cut_places=tuple(images or places),
        faults=faults,
        budget=_budget(request, _CRASH_BUDGET_S),
        engine=engine,
        ranks=ranks,
        local_ranks=ranks,
        timeout_s=_timeout_s(request),
        notes=tuple(notes),
    )

    def resized(size_bytes: int) -> Plan:
        smaller = bank_spec(_CRASH_SHAPE, size_bytes, seed)
        return replace(plan, bank=smaller, crash_bank=smaller)

    return _fitted(plan, resized, may_shrink=False, team=Team())


def _bank(request: Request, workload: Workload, seed: int) -> BankSpec:
    if request.size and request.from_checkpoint:
        raise BadInputError("A checkpoint has a size of its own. Drop --size or --from-checkpoint.")
    source = request.from_checkpoint or (None if request.size else workload.from_checkpoint)
    if source:
        try:
            return call_forked(lambda: checkpoint_spec(Path(source), seed), _READ_LIMIT_S)
        except ChildError as error:
            raise BadInputError(
                f"The reader of {source} {error}. Check that it is whole."
            ) from None
    size_bytes = parse_size(request.size) if request.size is not None else workload.size
    size_bytes = size_bytes or full_size_bytes(workload.shape.lower()) or _DEFAULT_SIZE_BYTES
    return bank_spec(workload.shape, size_bytes, seed)


def _strategies(
    names: Sequence[str], formats: Sequence[str], bank: BankSpec, ranks: int
) -> tuple[StrategySpec, ...]:
    resolved = (resolve(name, format_name) for name in names for format_name in formats)
    specs = tuple({(spec.name, spec.format): spec for spec in resolved}.values())
    for spec in specs:
        spec.check(bank.layout)
        if ":" in spec.name:
            _check_import(spec.name)
    return tuple(map(over_ranks, specs)) if ranks > 1 else specs


def _check_import(name: str) -> None:
    try:
        call_forked(lambda: check_class(name), _IMPORT_LIMIT_S)
    except ChildError as error:
        raise BadInputError(f"Importing {name} {error}. Check that it imports by itself.") from None


def _faults(names: Sequence[str], default: Sequence[Fault]) -> tuple[Fault, ...]:
    faults = map(parse_fault, names) if names else default
    # The control run is always made.
    return tuple(fault for fault in dict.fromkeys(faults) if fault is not Fault.NONE)


def _budget(request: Request, default_s: float) -> Budget:
    """Zero lifts the limit on time, and so does a limit on states alone."""
    if request.budget is not None:
        return Budget.chosen(request.max_states, request.budget)
    if request.max_states:
        return Budget(request.max_states)
    return Budget(None, default_s or math.inf, by_default=bool(default_s))


def _timeout_s(request: Request) -> float | None:
    if request.timeout is None:
        return None
    if not (timeout_s := parse_duration(request.timeout)):
        raise BadInputError("Every wait has a bound, so --timeout cannot be 0. Try --timeout 10m.")
    return timeout_s


def _places(directories: Sequence[str], team: Team, ranks: int) -> tuple[list[Place], list[Note]]:
    # First, since what a killed run left may be all that makes the directory full.
    for directory in directories_of(directories):
        for line in clear_leftovers(directory):
            print(line, file=sys.stderr)
    places = [as_seen_by(team, place, ranks) for place in find_places(directories)]
    return places, [note for place in places for note in warnings(place.target)]


def _images(places: list[Place], texts: Sequence[str]) -> tuple[list[Place], list[Note]]:
    filesystems = dict.fromkeys(map(parse_filesystem, texts))
    images = [place.image(filesystem) for place in places for filesystem in filesystems]
    note = Note(
        message="An image is a filesystem in a file, on a loop device. It compares filesystems, and "
        "proves nothing about a drive.",
        remedy="To time a filesystem alone, name a directory on a real mount of it.",
    )
    return images, [note] if images else []


def _fitted(
    plan: Plan, resized: Callable[[int], Plan] | None, may_shrink: bool, team: Team
) -> Plan:
    def shortage(candidate: Plan) -> str | None:
        return next(filter(None, team.gather(needs.shortage(candidate))), None)

    lack = shortage(plan)
    if lack is None:
        return plan
    smaller = map(resized, needs.smaller_sizes(plan.bank.size_bytes)) if resized else ()
    fitting = next((other for other in smaller if shortage(other) is None), None)
    if fitting is None:
        raise BadInputError(f"{lack} Free some, or choose a smaller bank or another directory.")
    size = format_size(fitting.bank.size_bytes)
    if not may_shrink:
        raise BadInputError(f"{lack} Try --size {size.replace(' ', '')}.")
    note = Note(
        message=f"The bank was made smaller, to {size}. {lack}",
        remedy="For the full size, free that much or leave out the strategy or target that needs it.",
    )
    return replace(fitting, notes=(*fitting.notes, note))
