"""What each fault does to a checkpoint that was saved with plain ``torch.save``."""

from collections import defaultdict

from durabench.records.cells import CellResult, Level, is_plain_torch_save
from durabench.records.safety import Safety
from durabench.records.schema import Target
from durabench.records.targets import mount_faults_of
from durabench.records.verdicts import DEFAULT_FAULTS, Fault, Verdict
from durabench.report.blocks import Block, Line, Table, TableEntry, TableRow, Tone
from durabench.report.labels import FAULT_NAMES, methods_and_sizes, with_ranks
from durabench.report.wording import counted

_HEADERS = FAULT_NAMES | {Fault.IO_ERROR: "Full disk or I/O error"}
#: For each unsafe verdict, the words for when it was seen, and for when only the model found it.
_LOSSES = {
    Verdict.CORRUPT: ("loads wrong values", "may load wrong values"),
    Verdict.LOST: ("loses the checkpoint", "may lose the checkpoint"),
    Verdict.FAILED: ("fails the check", "may fail the check"),
    Verdict.STUCK: ("cannot save again", "may not save again"),
    Verdict.ROLLED_BACK: ("loses the last save", "may lose the last save"),
}


def what_plain_save_loses(safety: Safety, timed: bool) -> list[Block]:
    """If it was not crashed, say so only to a user who is comparing strategies by their timings."""
    rows_by_faults: dict[tuple[Fault, ...], list[TableRow]] = defaultdict(list)
    for row in filter(is_plain_torch_save, safety.rows):
        target = safety.targets[row.target]
        faults = (*DEFAULT_FAULTS, *mount_faults_of(target))
        losses = [_loss(safety.evidence(row, fault), target) for fault in faults]
        rows_by_faults[faults].append([with_ranks(row.target, row.ranks), *losses])
    if rows_by_faults:
        return [
            Table(["Target", *(_HEADERS[fault] for fault in faults)], table_rows)
            for faults, table_rows in rows_by_faults.items()
        ]
    return [Line("It was not crash-tested. Add --strategy overwrite to see.")] if timed else []


def _loss(cell: CellResult, target: Target) -> TableEntry:
    if cell.fault is Fault.POWER_CUT and target.volatile:
        return TableEntry("loses everything", Tone.BAD, "the target is in memory")
    if not cell.verdict.tested:
        return TableEntry("not tested", Tone.DOUBTFUL)
    if cell.level is Level.SAFE:
        words = "no loss seen"
    elif cell.level is Level.UNKNOWN:
        tried = sum(search.tried for search in cell.searches)
        words = f"no loss in {counted(tried, 'state')}, but unknown"
    else:
        seen, modelled = _LOSSES[cell.verdict]
        words = modelled if cell.modelled else seen
    return TableEntry(words, Tone(cell.level), methods_and_sizes(*cell.deciding))
