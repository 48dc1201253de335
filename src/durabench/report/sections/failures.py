"""Describes a failure: what happened, its likely cause and fix, and the command that replays it."""

from durabench.records.safety import Safety
from durabench.records.schema import Outcome
from durabench.records.verdicts import Verdict
from durabench.report.analysis.failures import Failure, chief_failures
from durabench.report.blocks import Block, Bullets, Code, Line, Section, Tone, sections_of
from durabench.report.labels import cell_title, engines_and_sizes
from durabench.report.wording import clipped, counted, shell_word

#: The start of a loader's error is its useful part. The CSV table has the whole of it.
_MOST_DETAIL_CHARACTERS = 200
_MOST_FACT_CHARACTERS = 500


def failure_section(safety: Safety) -> list[Section]:
    blocks: list[Block] = []
    for cell in safety.cells:
        for failure in chief_failures(cell):
            blocks.append(Line(failure_headline(failure), f"{cell_title(cell)}:", Tone.BAD))
            blocks.append(
                Bullets([Line(text, f"{name}:") for name, text in failure_facts(failure)])
            )
            if failure.replayable:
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
    facts = [("When", outcome.point), ("Steps", _steps(outcome)), ("Found", detail)]
    if failure.cause:
        facts += [("Likely cause", failure.cause.explanation), ("Fix", failure.cause.fix)]
    return [(name, clipped(text, _MOST_FACT_CHARACTERS)) for name, text in facts if text]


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
