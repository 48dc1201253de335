"""What the verdicts add up to, and for each unknown the reason and the command that would settle it."""

from collections.abc import Iterator, Mapping

from durabench.records.cells import Level
from durabench.records.safety import Safety
from durabench.records.schema import Target
from durabench.records.targets import mount_faults_of
from durabench.records.verdicts import DEFAULT_FAULTS, Fault
from durabench.report.analysis.coverage import Coverage
from durabench.report.analysis.timings import timing_groups
from durabench.report.blocks import Block, Code, Line, Section, Tone, sections_of
from durabench.report.labels import cell_title
from durabench.report.load.results import Results
from durabench.report.sections.mounts import limits_of_mounts
from durabench.report.wording import clipped, counted, listed

_MOST_GAPS_PER_CELL = 3
_MOST_MESSAGE_CHARACTERS = 600
SAVER_ALONE = (
    "No directory was named, so this judges the saver alone, and says nothing about the storage that "
    "it ran on. To ask about a storage, name a directory on it."
)


def unknown_section(safety: Safety) -> list[Section]:
    blocks: list[Block] = []
    for cell in safety.cells:
        for gap in cell.gaps[:_MOST_GAPS_PER_CELL]:
            message = clipped(gap.message, _MOST_MESSAGE_CHARACTERS)
            blocks.append(Line(message, f"{cell_title(cell)}:", Tone.DOUBTFUL))
            if gap.command:
                blocks.append(Code(gap.command, language="sh"))
    return sections_of({"Unknown, and what would settle it": blocks})


def conclusion_section(safety: Safety) -> list[Section]:
    blocks: list[Block] = [_conclusion_line(safety)]
    if judges_saver_alone(safety.targets):
        blocks.append(Line(SAVER_ALONE))
    blocks += _untested_on_mounts(safety)
    return [Section("Conclusion", blocks)]


def _untested_on_mounts(safety: Safety) -> list[Line]:
    return [Line(text, "Not tested:") for text in limits_of_mounts(safety.targets)]


def conclusion_lines(results: Results) -> list[Line]:
    """Return the conclusion as a page shows it, above its sections.

    Results with timings compare strategies, some of them unsafe on purpose, and so get no overall level.
    """
    lines = []
    if not timing_groups(results):
        lines.append(_conclusion_line(results.safety))
    if judges_saver_alone(results.targets):
        lines.append(Line(SAVER_ALONE))
    elif alone := [file.path.name for file in results.sources if judges_saver_alone(file.targets)]:
        lines.append(Line(SAVER_ALONE, f"In {listed(alone)}:"))
    return lines


def judges_saver_alone(targets: Mapping[str, Target]) -> bool:
    """Whether the user asked about none of these targets, which are only where the tests ran."""
    return bool(targets) and not any(target.asked for target in targets.values())


def _conclusion_line(safety: Safety) -> Line:
    level, text = safety.level, _conclusion(safety)
    if any(file.leaks for file in safety.sources):
        text += " There is also a leak: see the warnings."
    return Line(text, f"{level.capitalize()}.", Tone(level))


def _conclusion(safety: Safety) -> str:
    if safety.level is Level.UNSAFE:
        return "Some crash state was not intact."
    if not safety.cells:
        return "No crash state was judged, so nothing is known to be safe."
    if safety.level is Level.UNKNOWN:
        return "No loss was seen, but the evidence does not show that there is none."
    faults = [fault for fault in safety.faults if fault is not Fault.NONE]
    of_mounts = (fault for target in safety.targets.values() for fault in mount_faults_of(target))
    untried = [fault for fault in (*DEFAULT_FAULTS, *of_mounts) if fault not in faults]
    under = f"under {listed(faults)}" if faults else "with no fault"
    text = f"Every state was intact {under}."
    searches = [s for cell in safety.cells if cell.fault in faults for s in cell.searches]
    if searches and all(search.bound for search in searches):
        text += f" Each search finished its bound: {counted(Coverage.of(searches).bound, 'state')} in all."
    cut = [cell.row.target for cell in safety.cells if cell.fault is Fault.POWER_CUT]
    if cut and (
        others := [name for name, t in safety.targets.items() if t.asked and name not in cut]
    ):
        text += f" The power cuts speak for {listed(cut)}, and not for {listed(others)} itself."
    return f"{text} Not asked for: {listed(untried)}." if untried else text


def plug_lines(safety: Safety) -> Iterator[str]:
    """Yield the verdict on the one state of a ``plug check``, and what it is worth."""
    cell = next(cell for cell in safety.cells if cell.searches)
    outcome = cell.searches[0].outcomes[0]
    steps = f"step {outcome.acked_step} was acknowledged, and step {outcome.loaded_step} came back"
    if outcome.verdict.unsafe:
        yield f"{outcome.verdict}: {outcome.detail}"
    elif outcome.loaded_step is not None:
        yield f"{outcome.verdict}: {steps}"
    if cell.fault is Fault.NONE:
        yield "No power cut is known to have happened, so this says nothing about how the drive takes one."
    for gap in cell.gaps:
        yield f"Unknown. {gap.message} To settle it: {gap.command}"
