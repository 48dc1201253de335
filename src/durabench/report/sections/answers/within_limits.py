"""The words that must go with a strategy which is named for a mount, though it is not safe there."""

from collections import defaultdict

from durabench.records.cells import Level
from durabench.records.prospects import faults_survived
from durabench.records.safety import Safety
from durabench.records.verdicts import Fault
from durabench.report.analysis.mount_limits import Limit, limits_of
from durabench.report.analysis.recommendations import Recommendation
from durabench.report.blocks import Line, Tone
from durabench.report.labels import parties, row_name, verdict_words, with_ranks
from durabench.report.wording import clipped, listed

_EVENTS = {Fault.POWER_CUT: "a power cut of the server", Fault.LINK_LOSS: "a dropped link"}
_MOST_GAP_CHARACTERS = 300


def limit_lines(recommendation: Recommendation, safety: Safety) -> list[Line]:
    """Say what the named strategies survive and what they do not, once for those that are alike."""
    names_by_text: dict[str, list[str]] = defaultdict(list)
    for timings in recommendation.recommended:
        row = timings.row
        survived = f"safe under {listed(faults_survived(row, safety), most=len(Fault))} only."
        text = " ".join([survived, *map(_in_words, limits_of(row, safety))])
        names_by_text[text].append(row_name(row))
    group = recommendation.group
    target = with_ranks(group.target, group.ranks)
    lines = [
        Line(
            f"{listed(names)} {'is' if len(names) == 1 else 'are'} {text}",
            f"{target}:",
            Tone.DOUBTFUL,
        )
        for text, names in names_by_text.items()
    ]
    if careful := recommendation.flushes_everything:
        text = "is the fastest that is known to flush everything, so prefer it if the server may crash."
        lines.append(Line(f"{row_name(careful.row)} {text}"))
    return lines


def _in_words(limit: Limit) -> str:
    cell, cause = limit.cell, limit.cause
    event = _EVENTS[cell.fault]
    if cell.level is Level.UNKNOWN:
        why = clipped(cell.gaps[0].message, _MOST_GAP_CHARACTERS) if cell.searches else ""
        return f"What {event} would leave is unknown. {why}".rstrip()
    loss = f"Not safe under {event} ({verdict_words(cell)})"
    if not cause:
        return f"{loss}, for a reason that was not found."
    return f"{loss}, through the fault of {parties(cause)}. {cause.explanation} {cause.fix}"
