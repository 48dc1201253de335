"""Decides which searches a candidate needs before it may be called safe under a fault."""

from dataclasses import replace

from durabench.engines.engine import Engine
from durabench.engines.search import PlannedSearch
from durabench.engines.table import ENGINES
from durabench.records.cells import Row, is_plain_torch_save
from durabench.records.errors import UntestableError
from durabench.records.schema import Note
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.runs.candidates import Candidate
from durabench.runs.plan import SearchSettings
from durabench.storage.storage import Storage
from durabench.subjects.judgement import Judgement

_MODEL = ENGINES[EngineName.MODEL]


def searches_for(
    fault: Fault, candidate: Candidate, storage: Storage, settings: SearchSettings
) -> tuple[list[PlannedSearch], list[Note]]:
    """Return the wanted searches, and notes on the choice. One that cannot run has a ``skip_reason``.

    Each search after the first is there to doubt a pass, and is not needed once one has failed.
    """
    cell, budget = candidate.cell(storage), settings.budget
    if fault is Fault.POWER_CUT and is_plain_torch_save(Row.of(cell)):
        # A report leads with the worst that this can lose, and the first cut to fail is a mild one.
        budget = replace(budget, one_failure=False)
    bound_only = replace(budget, optional_s=0) if budget.is_default else budget
    budget = bound_only if candidate.bound_only else budget

    def planned(engine: Engine, skip_reason: Judgement | None) -> PlannedSearch:
        subject = candidate.subject_for(engine, fault)
        return PlannedSearch(
            engine, subject, fault, storage, cell, budget, settings.seed, skip_reason
        )

    able = [engine for engine in ENGINES.values() if fault in engine.faults]
    if settings.engine and fault not in settings.engine.faults:
        others = " or ".join(engine.name for engine in able)
        reason = f"The {settings.engine.name} engine cannot make a {fault}."
        unable = UntestableError(reason, f"Drop --engine, or choose {others}.")
        return [planned(settings.engine, candidate.skip_reason or _untested(unable))], []
    # What the user chose, with --engine or with --fs, is never replaced or added to by another engine.
    if settings.engine:
        able = [settings.engine]
    elif fault is Fault.POWER_CUT:
        own = storage.power_cut_engine
        able = [ENGINES[own]] if own else [engine for engine in able if engine.name.simulated]
    if candidate.skip_reason:
        return [planned(able[0], candidate.skip_reason)], []

    obstacles: list[UntestableError] = []
    for engine in able:
        if not (obstacle := engine.obstacle(storage, cell.size_bytes)):
            break
        obstacles.append(obstacle)
    else:
        return [planned(engine, _untested(*obstacles))], []
    searches = [planned(engine, None)]
    if _MODEL in able and engine is not _MODEL and not candidate.facts().proven:
        # The model finds states that one real filesystem, or one order of threads, may never produce.
        # Without it, a run as root could pass code that fails without root.
        obstacle = _MODEL.obstacle(storage, cell.size_bytes)
        searches.append(
            replace(planned(_MODEL, _untested(obstacle) if obstacle else None), second_opinion=True)
        )
    runnable = [search for search in searches if not search.skip_reason]
    like = runnable[-1] if fault is Fault.POWER_CUT else runnable[0]
    searches += [
        replace(
            like,
            subject=scenario.subject,
            cell=cell.model_copy(update={"size_bytes": scenario.subject.size_bytes}),
            budget=bound_only,
            skip_reason=scenario.skip_reason,
            scenario=scenario.name,
        )
        for scenario in candidate.scenarios
        if scenario.applies_to(fault)
    ]
    return searches, [_fallback_note(fault, storage, engine, o) for o in obstacles]


def _untested(*obstacles: UntestableError) -> Judgement:
    reasons = " ".join(obstacle.reason for obstacle in obstacles)
    remedies = " Or: ".join(obstacle.remedy for obstacle in reversed(obstacles))
    return Judgement(Verdict.UNTESTED, detail=f"{reasons} {remedies}")


def _fallback_note(
    fault: Fault, storage: Storage, engine: Engine, obstacle: UntestableError
) -> Note:
    message = f"On {storage.target.name}, the {engine.name} engine was used for the fault {fault}."
    return Note(message=f"{message} {obstacle.reason}", remedy=obstacle.remedy)
