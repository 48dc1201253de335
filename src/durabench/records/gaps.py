"""The reasons why passes may fall short of showing that a cell is safe.

Whatever is in doubt counts as a gap, because a false "safe" is the worst thing that we can say.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from durabench.records.cells import CellResult, Gap, SearchResult
from durabench.records.first_release import ENOUGH_STATES
from durabench.records.results import ResultFile
from durabench.records.schema import Target
from durabench.records.settling import plug_command, search_command
from durabench.records.targets import on_local_disk, recovers_alike, why_not_durable
from durabench.records.verdicts import MOUNT_FAULTS, EngineName, Fault, Reason, Verdict

_EVERY_STATE = ("--budget", "0")


def gaps_of(
    cell: CellResult, elsewhere: list[CellResult], targets: Mapping[str, Target]
) -> list[Gap]:
    """Return the cell's gaps. ``elsewhere`` holds the same code and fault on the other targets."""
    if cell.verdict.unsafe:
        return []
    # A real cut is a single crash state. It vouches for the storage, and cannot replace a search.
    real_cuts = [search for search in cell.searches if search.engine is EngineName.PLUG]
    storage_proved = any(
        cut.verdict is Verdict.INTACT and Reason.CUT_NOT_CONFIRMED not in cut.reasons
        for cut in real_cuts
    )
    by_run: dict[ResultFile, list[SearchResult]] = defaultdict(list)
    for search in [search for search in cell.searches if search not in real_cuts] or real_cuts:
        by_run[search.file].append(search)
    # One run that leaves no doubt is enough, so that a later run can settle an earlier one's gaps.
    # Earlier releases had no scenarios, so their runs settle nothing once there is one to search.
    runs = list(by_run.values())
    if any(search.scenario for search in cell.searches):
        runs = [run for run in runs if _knows_scenarios(run[0].file)] or runs
    fewest = min((list(_in_one_run(run, storage_proved)) for run in runs), key=len)
    return list(dict.fromkeys([*fewest, *_contradicted(cell, elsewhere, targets)]))


def _knows_scenarios(file: ResultFile) -> bool:
    """Scenarios came in the same release as the words for a bound."""
    return any(o.scenario for o in file.outcomes) or any(trial.bound for trial in file.trials)


def _untested(search: SearchResult, run: list[SearchResult]) -> Iterator[Gap]:
    for outcome in search.outcomes:
        if outcome.verdict.tested:
            continue
        message = outcome.detail or "No reason was recorded."
        if search.scenario:
            message = f"Not tested {search.scenario}. {message}"
        passed = [other.engine for other in run if other.verdict is Verdict.INTACT]
        if outcome.reason is Reason.NO_SECOND_OPINION and passed:
            yield Gap(
                f"The {passed[0]} engine found no loss, but the model engine could not give its second "
                f"opinion. {message} Naming the {passed[0]} engine accepts its evidence alone.",
                search_command(search, "--engine", passed[0]),
            )
        elif outcome.verdict is Verdict.UNSUPPORTED:
            yield Gap(message)
        else:
            # Where the search could only have been a stand-in, running it again would settle nothing.
            stand_in = _stand_in(search, storage_proved=False)
            yield Gap(message, stand_in.command if stand_in else search_command(search))


def _in_one_run(searches: list[SearchResult], storage_proved: bool) -> Iterator[Gap]:
    """Yield the gaps that one run leaves in a cell that showed no loss."""
    if untested := [gap for search in searches for gap in _untested(search, searches)]:
        yield from untested
        return
    for scenario in dict.fromkeys(search.scenario for search in searches):
        stand_ins = [_stand_in(s, storage_proved) for s in searches if s.scenario == scenario]
        if all(stand_ins):
            yield from filter(None, stand_ins[:1])
            break
    if not searches[0].file.complete:
        message = "The run was cut short, and may have had more to try here."
        yield Gap(message, search_command(searches[0]))
    for engine in dict.fromkeys(search.engine for search in searches):
        yield from _short_of_bound([search for search in searches if search.engine is engine])
    for search in searches:
        yield from _doubtful_passes(search)


def _stand_in(search: SearchResult, storage_proved: bool) -> Gap | None:
    """Say why a search tells nothing about the target that the user asked about, if it does not."""
    target, power_cut = search.target, search.outcomes[0].fault is Fault.POWER_CUT
    if not target.asked:
        return None
    elsewhere = search_command(search, directory="DIR_ON_A_DISK")
    if power_cut and (why := why_not_durable(target)):
        return Gap(why, elsewhere)
    if Reason.CUT_NOT_CONFIRMED in search.reasons and not storage_proved:
        return Gap("Nothing shows that the power was cut.", plug_command(search))
    if not search.engine.simulated:
        return None
    if not (on_local_disk(target) or storage_proved):
        stand_in = "The model engine" if search.engine is EngineName.MODEL else "A local image"
        return Gap(
            f"{stand_in} is no evidence about {target.host_filesystem or target.filesystem}, "
            "which is not known to be a local disk.",
            plug_command(search) if power_cut else search_command(search),
        )
    modelled = power_cut and search.engine is EngineName.MODEL and target.journal is False
    if modelled or Reason.IMAGE_HAD_JOURNAL in search.reasons:
        stand_in = "the model engine allows" if modelled else "it did on the image, which had one"
        return Gap(
            f"The filesystem has no journal, so a cut can do more damage there than {stand_in}. "
            "Root can cut the power under an image without one.",
            f"sudo {search_command(search)}",
        )
    return None


def _short_of_bound(searches: list[SearchResult]) -> Iterator[Gap]:
    """Yield the gaps of one engine's searches. Those that one command would finish share a gap."""
    by_command: dict[str, list[SearchResult]] = defaultdict(list)
    for search in searches:
        by_command[search_command(search, *_EVERY_STATE)].append(search)
    for command, alike in by_command.items():
        if not (short := [search for search in alike if search.tried_in_bound < search.bound]):
            continue
        tried, bound = sum(s.tried_in_bound for s in alike), sum(s.bound for s in alike)
        message = (
            f"The {short[0].engine} search stopped after {tried:,} of the {bound:,} states of its "
            "bound, and a pass needs them all."
        )
        if all(search.scenario for search in short):
            message += f" It fell short {'; '.join(search.scenario for search in short)}."
        yield Gap(message, command)


def _outrun_by_the_mount(search: SearchResult) -> Iterator[Gap]:
    """A search strikes at the writer's calls. It cannot vary what a client or server does by itself."""
    facts, fault = search.target.mount, search.outcomes[0].fault
    if not facts or search.engine is not EngineName.MOUNT or fault is Fault.LINK_LOSS:
        return
    doubt = "in its own time and order, and the search could not try every such moment."
    if facts.survives_client_loss is False:
        yield Gap(f"The client sends even flushed files {doubt} {facts.client_remedy}")
    elif fault is Fault.POWER_CUT and facts.survives_with_second_flush is False:
        yield Gap(f"The server writes out even flushed files {doubt} {facts.server_remedy}")


def _doubtful_passes(search: SearchResult) -> Iterator[Gap]:
    yield from _outrun_by_the_mount(search)
    if Reason.BLIND_CHECK in search.reasons:
        yield Gap(
            "--check does not mention {dir}, so it may never have looked at the crash states. Have it "
            "read the program's files under {dir}.",
            search_command(search),
        )
    if Reason.NOT_DETERMINISTIC in search.reasons:
        yield Gap(
            "The script is not deterministic, so nothing shows that it resumes with the right values. "
            "The warnings say what differs between two runs.",
            search_command(search),
        )
    if Reason.FEW_STATES in search.reasons:
        message = f"Under {ENOUGH_STATES} states are too few to show it safe."
        yield Gap(message, search_command(search, *_EVERY_STATE))
    if Reason.NO_SECOND_OPINION in search.reasons:
        message = f"The model engine did not check the {search.engine} engine's pass."
        yield Gap(message, search_command(search))
    strategy = search.strategy
    power_cut = search.outcomes[0].fault is Fault.POWER_CUT
    if power_cut and search.engine is EngineName.PLUG and not strategy.proven:
        yield Gap(
            "The checkpoint came back, but one cut is too few to show that this code is safe. Merge "
            "this result with a search of its crash states.",
            search_command(search, repeat_real_cut=False),
        )
    unchecked = strategy.exposes_unfinished_files and not strategy.loader_verifies
    if unchecked and power_cut:
        yield Gap(
            "A power cut can leave a block of zeros in its newest file, which its loader would not "
            "notice. Use marker, or --format numpy.",
            search_command(search, "--engine", EngineName.MODEL, on_image=False),
        )


def _contradicted(
    cell: CellResult, elsewhere: list[CellResult], targets: Mapping[str, Target]
) -> Iterator[Gap]:
    """Yield a gap if the same code failed on another target in a way that may apply here too."""
    failed = [other.row.target for other in elsewhere if other.verdict.unsafe]
    if cell.fault is Fault.POWER_CUT:
        # No two searches see the same block writes, so even a full one cannot overrule a loss.
        here = targets[cell.row.target]
        if alike := [name for name in failed if recovers_alike(here, targets[name])]:
            yield Gap(f"It passed here, but failed on {alike[0]}, which is mounted alike.")
    elif (
        failed
        and cell.fault not in MOUNT_FAULTS
        and any(search.tried < search.total for search in cell.searches)
    ):
        yield Gap(
            f"A sample passed here, but it failed on {failed[0]}.",
            search_command(cell.searches[0], *_EVERY_STATE),
        )
