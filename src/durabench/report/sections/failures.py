"""Describes a failure: what happened, the line to blame, the fix, and the command that replays it."""

from durabench.records.safety import Safety
from durabench.records.schema import Event, Outcome
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.report.analysis.additions import Addition, not_flushed
from durabench.report.analysis.failures import Failure, chief_failures
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Tone, sections_of
from durabench.report.labels import (
    cell_title,
    engines_and_sizes,
    line_and_text,
    line_with_callers,
    parties,
)
from durabench.report.wording import clipped, counted, printable, shell_word

#: The start of a loader's error is its useful part. The CSV table has the whole of it.
_MOST_DETAIL_CHARACTERS = 200
_MOST_FACT_CHARACTERS = 500
_MOST_ADDITIONS = 3
_FAULT_SUBJECTS = {
    Fault.KILL: "The job is killed",
    Fault.POWER_CUT: "The power is cut",
    Fault.CLIENT_LOSS: "The client is lost",
    Fault.LINK_LOSS: "The link drops",
}


def failure_section(safety: Safety) -> list[Section]:
    blocks: list[Block] = []
    for cell in safety.cells:
        for failure in chief_failures(cell):
            blocks.append(Line(failure_headline(failure), f"{cell_title(cell)}:", Tone.BAD))
            blocks.append(
                Bullets([Line(text, f"{name}:") for name, text in failure_facts(failure)])
            )
            for order, code in code_to_add(failure):
                blocks += [Line(order), Code(code)]
            if failure.replayable:
                if code_to_add(failure):
                    blocks.append(Line("To look at this state:"))
                blocks.append(Code(replay_command(failure), language="sh"))
    return sections_of({"Failures": blocks})


def failure_headline(failure: Failure) -> str:
    """Say in one line how many states had the failure's verdict, and which engine made them."""
    search, verdict = failure.search, failure.outcome.verdict
    return (
        f"{verdict} in {search.counts[verdict]:,} of {counted(search.tried, 'state')} "
        f"({'may' if failure.modelled else 'did'} happen: {engines_and_sizes(search)})"
    )


def failure_facts(failure: Failure) -> list[tuple[str, str]]:
    """Return a name and a text for each thing that is known about the failure's crash state."""
    outcome = failure.outcome
    detail = outcome.detail
    # An audit has already chosen what to quote from its check's output, and the end may matter most.
    if len(detail) > _MOST_DETAIL_CHARACTERS and outcome.verdict is not Verdict.FAILED:
        detail = f"{detail[:_MOST_DETAIL_CHARACTERS]}..."
    facts = [("Scenario", outcome.scenario)]
    if outcome.smallest and outcome.point:
        facts.append(("Smallest case", _in_a_sentence(outcome)))
    else:
        facts += [("When", outcome.point), ("Steps", _steps(outcome))]
    facts += [("Found", detail), ("Failed call", _made_by(failure.failed_call))]
    if cause := failure.cause:
        if failure.search.target.mount:
            facts.append(("At fault", parties(cause)))
        facts.append(("Likely cause", cause.explanation))
        if failure.blamed_call is not failure.failed_call:
            facts.append(("Your code", _made_by(failure.blamed_call)))
        facts += [("Not flushed", not_flushed(cause)), ("Fix", cause.fix)]
    return [(name, clipped(text, _MOST_FACT_CHARACTERS)) for name, text in facts if text]


def code_to_add(failure: Failure) -> list[tuple[str, str]]:
    """Return each flush that the user's code lacks: a sentence that says where it goes, and its code.

    A library's code is not the user's to change, so it gets its one-line fix instead.
    """
    if fix := failure.search.strategy.fix:
        return [("Put this line in the place of the library's own import:", printable(fix))]
    return [
        (_order(addition), "\n".join(map(printable, addition.code.split("\n"))))
        for addition in failure.additions[:_MOST_ADDITIONS]
    ]


def _order(addition: Addition) -> str:
    return f"{addition.place.capitalize()} {line_and_text(addition.source)}, {addition.purpose}:"


def _made_by(call: Event | None) -> str:
    return f"{call.label}, at {line_with_callers(call.source)}" if call and call.source else ""


def _in_a_sentence(outcome: Outcome) -> str:
    point = outcome.point
    if not _is_a_time(outcome):
        sentence = f"{point[0].upper()}{point[1:]}."
    elif outcome.fault is Fault.POWER_CUT and outcome.engine is EngineName.MOUNT:
        sentence = f"The server loses power {point}."
    else:
        sentence = f"{_FAULT_SUBJECTS[outcome.fault]} {point}."
    if outcome.acked_step is None:
        return sentence
    if outcome.loaded_step is not None:
        loaded = f"step {outcome.loaded_step} came back"
    elif outcome.verdict is Verdict.CORRUPT:
        loaded = "values of no step came back"
    else:
        loaded = "nothing came back"
    return f"{sentence} Step {outcome.acked_step} had been acknowledged, and {loaded}."


def _is_a_time(outcome: Outcome) -> bool:
    """Whether the point only says when the fault struck, and so needs a subject."""
    first_word = outcome.point.partition(" ")[0]
    return outcome.fault in _FAULT_SUBJECTS and first_word in (
        "after",
        "before",
        "during",
        "in",
        "inside",
        "at",
    )


def _steps(outcome: Outcome) -> str:
    if outcome.acked_step is None:
        return ""
    nothing = "no step's values" if outcome.verdict is Verdict.CORRUPT else "none"
    loaded = nothing if outcome.loaded_step is None else outcome.loaded_step
    return f"acknowledged {outcome.acked_step}, loaded {loaded}"


def replay_command(failure: Failure) -> str:
    """Return the shell command that rebuilds the failure's crash state, or nothing if none can."""
    if not failure.replayable:
        return ""
    path = str(failure.search.file.path)
    if path.startswith("-"):
        path = f"./{path}"  # Otherwise it would be read as a flag.
    state_id = failure.outcome.id.encode(errors="backslashreplace").decode()
    return f"durabench replay {shell_word(path)} {shell_word(state_id)}"
