"""Which of several disks or filesystems wins: in a sentence for the first screen, and in a table."""

from collections.abc import Iterator

from durabench.records.cells import Level
from durabench.records.speed.intervals import CONFIDENCE, FEWEST_ROUNDS, Ranking, ratio
from durabench.report.analysis.storage_rankings import Entrant, StorageRanking, against
from durabench.report.blocks import Block, Line, Table, TableEntry, TableRow, Tone
from durabench.report.labels import strategy_name
from durabench.report.wording import MISSING, duration, listed

_DOUBTS = {
    Ranking.TOO_CLOSE: "it is too close to call against {targets}",
    Ranking.TOO_FEW_ROUNDS: "ruling out {targets} takes --rounds {rounds} or more",
    Ranking.BUSY_HOST: "other work may have slowed {targets}",
}
_FLAWS = {Level.UNSAFE: "is unsafe", Level.UNKNOWN: "was not shown to be safe"}
_LEGEND = (
    f"Targets are ranked by one strategy, with a {CONFIDENCE:.0%} confidence interval. An image or a "
    "test server has a cost of its own, so it is never ranked against a directory."
)


def winner_line(ranking: StorageRanking) -> Line:
    """Name the winner. A target wins only with a strategy that is safe on it."""
    leader = ranking.leader
    if leader is None:
        targets = listed(entrant.target for entrant in ranking.entrants)
        return Line(f"Nothing on {targets} survives a power cut.", "No storage wins.")
    text = " ".join([_saves(ranking, leader), *_caveats(ranking, leader)])
    if ranking.doubts:
        return Line(text, "No storage is shown to win.")
    if leader.level is Level.SAFE:
        return Line(text, f"{leader.target} wins.", Tone.GOOD)
    return Line(text, f"{leader.target} leads, on speed alone.", Tone.DOUBTFUL)


def _place(entrant: Entrant) -> str:
    at_server = entrant.timings.at_server_s is not None
    return f"the server of {entrant.target}" if at_server else entrant.target


def _saves(ranking: StorageRanking, leader: Entrant) -> str:
    times = listed(f"{duration(e.save.median_s)} on {_place(e)}" for e in ranking.entrants)
    text = f"With {strategy_name(leader.timings.row)}, a save is written and flushed in {times}"
    doubts = [
        words.format(targets=listed(targets), rounds=FEWEST_ROUNDS)
        for why, words in _DOUBTS.items()
        if (targets := [other.target for other, doubt in ranking.doubts.items() if doubt is why])
    ]
    return f"{text}. {leader.target} is ahead, but {listed(doubts)}." if doubts else f"{text}."


def _caveats(ranking: StorageRanking, leader: Entrant) -> Iterator[str]:
    if leader.level is not Level.SAFE:
        yield f"The strategy {_FLAWS[leader.level]} on {leader.target}."
    passed_over = [entrant for entrant in ranking.entrants if entrant not in ranking.eligible]
    for level, flaw in _FLAWS.items():
        if targets := listed(e.target for e in passed_over if e.durable and e.level is level):
            yield f"The strategy {flaw} on {targets}, which therefore cannot win."
    if volatile := listed(entrant.target for entrant in passed_over if not entrant.durable):
        yield f"Nothing on {volatile} survives a power cut."
    if restorer := ranking.fastest_to_restore:
        yield f"Restores are fastest on {restorer.target}."
    if ranking.unranked:
        yield f"The same strategy and checkpoint were not timed on {listed(ranking.unranked)}."


def ranking_blocks(rankings: list[StorageRanking]) -> list[Block]:
    return [*map(_table, rankings), Line(_LEGEND, aside=True)] if rankings else []


def _table(ranking: StorageRanking) -> Table:
    leader = ranking.leader or ranking.entrants[0]
    headers = ["Target", "Safety", "Flushed in", "Restore", "Time / leader's", "It is"]
    rows = [_table_row(entrant, leader) for entrant in ranking.entrants]
    caption = f"Storage ranked by {strategy_name(leader.timings.row)}, {ranking.size_label}"
    numbers = range(headers.index("Flushed in"), headers.index("It is"))
    return Table(headers, rows, caption, number_columns=numbers)


def _table_row(entrant: Entrant, leader: Entrant) -> TableRow:
    level = entrant.level if entrant.durable else f"{entrant.level} (volatile)"
    row: TableRow = [
        _place(entrant),
        TableEntry(level, Tone(entrant.level)),
        duration(entrant.save.median_s),
        duration(entrant.restore.median_s) if entrant.restore else MISSING,
    ]
    if entrant is leader:
        return [*row, MISSING, "the leader"]
    times = ratio(entrant.save.samples_s, leader.save.samples_s)
    return [*row, str(times), against(entrant.save, leader.save)]
