"""What an adaptive run had not decided when it ended, with the commands that would decide it."""

from collections.abc import Iterator

from durabench.records.cells import Level
from durabench.records.results import ResultFile
from durabench.records.settling import rounds_command
from durabench.records.speed.intervals import Ranking
from durabench.report.analysis.recommendations import FastestStrategy, Recommendation
from durabench.report.analysis.timings import Measure
from durabench.report.blocks import Block, Code, Line, Tone
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.wording import listed

_QUESTIONS: dict[Measure, str] = {
    "stall_s": "stalls least",
    "durable_s": "is flushed soonest",
    "at_server_s": "is at the server soonest",
}
#: An interval narrows with the square root of the rounds, so this many times as many halve it.
_MORE_ROUNDS = 4


def still_open(recommendations: list[Recommendation], results: Results) -> Iterator[Block]:
    for recommendation in recommendations:
        files = results.files_that_timed([recommendation.group.target])
        if adaptive := [file for file in files if file.run.most_rounds]:
            both = (recommendation.least_stall, recommendation.soonest_durable)
            leaders = [fastest for fastest in both if fastest]
            yield from _rankings([one for one in leaders if one.unranked], adaptive[-1])
            yield from _searches(recommendation, leaders, results)


def _rankings(undecided: list[FastestStrategy], file: ResultFile) -> Iterator[Block]:
    if not undecided:
        return
    questions = (
        f"which of {listed(row_name(t.row) for t in (one.timings, *one.unranked))} "
        f"{_QUESTIONS[one.measure]}"
        for one in undecided
    )
    rivals = list(dict.fromkeys(t for one in undecided for t in (one.timings, *one.unranked)))
    target, rounds = rivals[0].row.target, max(len(timings.rounds) for timings in rivals)
    busy = any(one.doubt is Ranking.BUSY_HOST for one in undecided)
    remedy = "Stop other work on the disk, and time them again" if busy else "Time them for longer"
    text = f"{', and '.join(questions)}. The run ended after {rounds} rounds. {remedy}:"
    yield Line(text, f"Still open on {target}:", Tone.DOUBTFUL)
    rows = [timings.row for timings in rivals]
    command = rounds_command(file.run, file.targets[target], rows, _MORE_ROUNDS * rounds)
    yield Code(command, language="sh")


def _searches(
    recommendation: Recommendation, leaders: list[FastestStrategy], results: Results
) -> Iterator[Block]:
    """Name each strategy that would be recommended instead, if only it were known to be safe."""
    safety = results.safety
    for timings in [] if recommendation.limited else recommendation.group.strategies:
        row = timings.row
        faster = any(timings.median_s(f.measure) < f.timings.median_s(f.measure) for f in leaders)
        if not (faster and safety.level_of(row) is Level.UNKNOWN):
            continue
        gaps = [gap for fault in safety.faults_of(row) for gap in safety.evidence(row, fault).gaps]
        if gap := next((gap for gap in gaps if gap.command), None):
            text = f"whether {row_name(row)}, which was faster, is safe. {gap.message}"
            yield Line(text, f"Still open on {row.target}:", Tone.DOUBTFUL)
            yield Code(gap.command, language="sh")
