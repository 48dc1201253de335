"""Makes the plans of ``run`` and ``crash``, and refuses at once whatever cannot work."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from durabench.banks.checkpoints import checkpoint_spec
from durabench.banks.shapes import bank_spec, full_size_bytes
from durabench.banks.spec import BankSpec
from durabench.records.errors import BadInputError
from durabench.records.schema import HOST, Note
from durabench.records.sizes import GIB, KIB, parse_duration, parse_size
from durabench.records.speed.standings import FIRST_ROUNDS
from durabench.records.verdicts import DEFAULT_FAULTS, Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.fitting import fitted
from durabench.runs.mounts import notes_on, with_client
from durabench.runs.places import Place, places_to_crash, ready
from durabench.runs.plan import Plan, RankLayout, SearchSettings, TimingSettings
from durabench.runs.request import DEFAULT_BUDGET_S, Request
from durabench.runs.sharing import as_seen_by
from durabench.runs.strategies import measured_keeps, resolve_all
from durabench.runs.targets import (
    asked_or_scratch,
    can_mount,
    find_directories,
    images_on,
    served_on,
)
from durabench.runs.workloads import Workload, built_in, load_workload
from durabench.storage.facts import warnings
from durabench.storage.image import hide_mounts_of
from durabench.storage.mounts.served import Served
from durabench.storage.storage import Storage
from durabench.strategies.contract import StrategySpec
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.processes.teams import Team
from durabench.timing.devices import check_device, parse_device

#: The shape of every bank that is searched: a few tensors of different types and sizes.
CRASH_SHAPE = "mixed"
_DEFAULT_SIZE_BYTES, _SMALLEST_BANK_BYTES = 2 * GIB, 4 * KIB
#: A crash state takes about this many times as long with several ranks.
_RANKS_SLOWDOWN = 4
_READ_LIMIT_S = 600.0
_ROUNDS_WITHOUT_ADAPTING = 3
_ON_ONE_HOST = Note(
    message="Saves were timed on every host. Faults were made on rank 0's alone, with a process for "
    "each rank and at the crash size."
)
_ON_A_GPU = Note(
    message="The timed saves start on the GPU, and the timed loads end there. The crash searches keep "
    "their tensors on the host."
)
_ON_AN_IMAGE = Note(
    message="An image is a filesystem in a file, on a loop device. It compares filesystems, and "
    "proves nothing about a drive.",
    remedy="To time a filesystem alone, name a directory on a real mount of it.",
)


def plan_run(request: Request, team: Team | None = None, may_adapt: bool = True) -> Plan:
    """Plan ``run``. Each of torchrun's ranks plans for itself, and they all come to the same plan.

    A caller that takes the rounds itself cannot adapt their number, and says so with ``may_adapt``.
    """
    team = team or Team()
    ranks = _ranks(request, team)
    name, workload = load_workload(request.workload)
    seed = workload.seed if request.seed is None else request.seed
    bank = _on_device(_bank(request, workload, seed), request.device)
    crash_bytes = min(workload.crash_size, max(bank.size_bytes, _SMALLEST_BANK_BYTES))
    crash_bank = bank_spec(CRASH_SHAPE, parse_size(request.crash_size or str(crash_bytes)), seed)
    names, formats = request.strategies or workload.strategies, request.formats or workload.formats
    strategies = resolve_all(names, formats, bank, ranks.total)
    # This follows the strategies' imports, since one of those may spoil CUDA for every fork.
    _check_device(bank, ranks)
    timing = _timing(request, workload, bank, strategies, ranks)
    if timing.adaptive and not may_adapt:
        timing = replace(timing, rounds=_ROUNDS_WITHOUT_ADAPTING, adaptive=False)
    budget = request.chosen_budget(_optional_s(workload, strategies, ranks))
    budget = replace(budget, one_failure=timing.adaptive and budget.is_default)
    places, notes = _run_places(request, workload, team, ranks)
    if team.size == 1:
        # The probes of served mounts come next, and must leave nothing if the run is killed.
        hide_mounts_of(place.storage for place in places if place.storage.target.mount)
    places, faults = ready(places, request.chosen_faults(workload.faults), request)
    searches = SearchSettings(faults, budget, seed=seed)
    notes = (*bank.notes, *notes, *notes_on(request.client))
    candidates = _candidates(
        places[0].storage, places, strategies, crash_bank, timing.timeout_s, team
    )
    plan = Plan("run", candidates, searches, timing, ranks, bank, name, request.label, notes)
    return fitted(plan, team, may_shrink=workload.shrink_to_fit and not request.size)


def plan_crash(
    request: Request, classes: Sequence[StrategySpec] = (), scratch: Path = Path()
) -> Plan:
    """Plan ``crash``. ``classes`` are tested besides the strategies that the request names.

    If it names no directory, the saver alone is judged, and the files go under ``scratch``.
    """
    if not (request.strategies or classes):
        raise BadInputError("Name a strategy to crash, as in --strategy rename+fsync+dirsync.")
    team, seed = Team(), request.seed or 0
    ranks = _ranks(request, team)
    bank = bank_spec(CRASH_SHAPE, parse_size(request.size or "4MiB"), seed)
    engine = request.chosen_engine()
    named = resolve_all(request.strategies, request.formats or ["torch"], bank, ranks.total)
    faults = request.chosen_faults([f for f in DEFAULT_FAULTS if not engine or f in engine.faults])
    budget, timeout_s = request.chosen_budget(), request.chosen_timeout_s()
    directory = as_seen_by(team, asked_or_scratch(request.directories, scratch), ranks.total)
    places, faults = places_to_crash("crash", request, directory, faults)
    searches = SearchSettings(faults, budget, engine, seed)
    candidates = _candidates(directory, places, [*named, *classes], bank, timeout_s, team)
    notes = (*(warnings(directory.target) if directory.target.asked else ()),)
    notes += tuple(notes_on(request.client))
    plan = Plan("crash", candidates, searches, None, ranks, bank, label=request.label, notes=notes)
    return fitted(plan, team, may_shrink=False)


def _ranks(request: Request, team: Team) -> RankLayout:
    total = request.ranks or team.size
    if team.size not in (1, total):
        raise BadInputError(f"torchrun started {team.size} ranks, not {total}. Drop --ranks.")
    return RankLayout(total, team.rank, team.local_size if team.size > 1 else total)


def _bank(request: Request, workload: Workload, seed: int) -> BankSpec:
    if request.size and request.from_checkpoint:
        raise BadInputError("A checkpoint has a size of its own. Drop --size or --from-checkpoint.")
    source = request.from_checkpoint or (None if request.size else workload.from_checkpoint)
    if source:
        path = Path(source).expanduser()
        try:
            return call_forked(lambda: checkpoint_spec(path, seed), _READ_LIMIT_S)
        except ChildError as error:
            raise BadInputError(
                f"The reader of {source} {error}. Check that it is whole."
            ) from None
    size_bytes = parse_size(request.size) if request.size is not None else workload.size
    size_bytes = size_bytes or full_size_bytes(workload.shape.lower()) or _DEFAULT_SIZE_BYTES
    return bank_spec(workload.shape, size_bytes, seed)


def _on_device(bank: BankSpec, name: str | None) -> BankSpec:
    if name is None or (device := parse_device(name)) == HOST:
        return bank
    # With this, a library that asks whether there is a GPU does not start CUDA in this process.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    return replace(bank, device=device, notes=(*bank.notes, _ON_A_GPU))


def _check_device(bank: BankSpec, ranks: RankLayout) -> None:
    if bank.device == HOST:
        return
    first = ranks.rank - ranks.rank % ranks.local
    on_this_host = range(first, first + ranks.local)
    try:
        call_forked(lambda: check_device(bank, ranks.total, on_this_host), _READ_LIMIT_S)
    except ChildError as error:
        raise BadInputError(f"The check of {bank.device} {error}. Check nvidia-smi.") from None


def _optional_s(workload: Workload, strategies: list[StrategySpec], ranks: RankLayout) -> float:
    """Return a search's time for optional states. Nothing is known of a user's class, so it gets more."""
    optional_s = workload.crash_budget * (_RANKS_SLOWDOWN if ranks.total > 1 else 1)
    if optional_s and any(strategy.users_own for strategy in strategies):
        return max(optional_s, DEFAULT_BUDGET_S)
    return optional_s


def _timing(
    request: Request,
    workload: Workload,
    bank: BankSpec,
    strategies: list[StrategySpec],
    ranks: RankLayout,
) -> TimingSettings:
    sustain_s = parse_duration(request.sustain) if request.sustain else 0
    sustained = {strategy.name for strategy in strategies} if sustain_s else set()
    if not request.strategies and "durable" in sustained:
        sustained = {"durable"}
    # Faults are made on one host, which may not have room for the whole bank.
    killed = ranks.local == ranks.total and Fault.KILL in request.chosen_faults(workload.faults)
    kills = workload.kills if killed else 0
    rounds = request.rounds or workload.rounds
    timeout_s = request.chosen_timeout_s()
    return TimingSettings(
        bank,
        rounds or FIRST_ROUNDS,
        kills,
        frozenset(sustained),
        sustain_s,
        timeout_s,
        adaptive=rounds is None,
        flags=_repeated_flags(request),
    )


def _repeated_flags(request: Request) -> tuple[str, ...]:
    flags: list[str] = []
    if (workload := request.workload.lower()) != Request.workload:
        flags += ["--workload", workload if workload in built_in() else "WORKLOAD"]
    if request.from_checkpoint:
        flags += ["--from-checkpoint", "CHECKPOINT"]
    given = {
        "--size": request.size,
        "--device": request.device,
        "--seed": request.seed,
        "--crash-size": request.crash_size,
        "--budget": request.budget,
        "--max-states": request.max_states,
        "--timeout": request.timeout,
    }
    for flag, value in [*given.items(), *(("--fault", fault) for fault in request.faults)]:
        if value is not None:
            flags += [flag, str(value)]
    return tuple(flags)


def _run_places(
    request: Request, workload: Workload, team: Team, ranks: RankLayout
) -> tuple[list[Place], tuple[Note, ...]]:
    """Return where ``run`` tests, and notes on those places.

    An image that cannot be timed here still has its power cuts planned, so that it is never dropped.
    """
    one_host = ranks.local == ranks.total
    filesystems = request.filesystems or (() if request.client else workload.filesystems)
    directories: list[Place] = []
    timed_images: list[Place] = []
    served: list[Served] = []
    notes = []
    for found in find_directories(request.directories):
        directory = as_seen_by(team, found, ranks.total)
        images = images_on(directory, filesystems)
        timed = [image for image in images if can_mount(image) and one_host]
        own = with_client(directory, request)
        directories.append(Place(own, (own, *(i for i in images if i not in timed))))
        timed_images += map(Place.alone, timed)
        served = served or served_on(directory, filesystems)
        notes += warnings(directory.target)
        notes += [_ON_AN_IMAGE] if images and _ON_AN_IMAGE not in notes else []
    if served and not one_host:
        raise BadInputError(
            f"Only this host could reach the server of --fs {served[0].spec}. Run it on one host."
        )
    if not one_host:
        notes.append(_ON_ONE_HOST)
    return [*directories, *timed_images, *map(Place.alone, served)], tuple(notes)


def _candidates(
    scratch: Storage,
    places: list[Place],
    strategies: list[StrategySpec],
    bank: BankSpec,
    timeout_s: float | None,
    team: Team,
) -> tuple[StrategyCandidate, ...]:
    """``scratch`` is where a user's class is tried, to learn how many checkpoints it keeps."""
    # Rank 0 measures for all, so that every rank makes the same number of saves.
    measuring = [] if team.rank else strategies
    keeps = team.gather([measured_keeps(s, bank, scratch, timeout_s) for s in measuring])[0]
    strategies = [replace(s, keeps=n) for s, n in zip(strategies, keeps, strict=True)]
    return tuple(
        StrategyCandidate(storage, cut_on, strategy, bank, timeout_s)
        for storage, cut_on in places
        for strategy in strategies
    )
