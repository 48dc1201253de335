"""The one meaning of "safe". The exit status, JUnit, the pytest fixture and the report all use it.

Unsafe means that some crash state was not intact. Safe means that every wanted search ran, on the
storage that the user asked about or on something that stands for it, that it tried every state of its
bound, and that every state was intact. All else is unknown, and ``gaps`` says why.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from durabench.records.cells import CellResult, Gap, Level, Row, grouped
from durabench.records.gaps import gaps_of
from durabench.records.results import ResultFile
from durabench.records.settling import cell_command
from durabench.records.sizes import size_argument
from durabench.records.targets import is_remote, mount_faults_of, recovers_alike, why_not_durable
from durabench.records.verdicts import DEFAULT_FAULTS, MOUNT_FAULTS, NAMED_FAULTS, EngineName, Fault


def assess(sources: Sequence[ResultFile]) -> "Safety":
    """Add up the verdicts of one run, or of several whose targets have been named apart."""
    return Safety(sources)


def _worst(levels: Iterable[Level]) -> Level:
    """Having tested nothing is unknown."""
    return min(levels, key=list(Level).index, default=Level.UNKNOWN)


class Safety:
    """How safe each cell, each row and the whole of some results are."""

    def __init__(self, sources: Sequence[ResultFile]) -> None:
        self.sources = sources
        # Of one storage's records, the last counts, but one that knows its mount goes before any other.
        found = [pair for file in sources for pair in file.targets.items()]
        self.targets = dict(found) | {name: target for name, target in found if target.mount}
        self._cells = {key: CellResult(*key, found) for key, found in grouped(sources).items()}
        self._rows_by_code: dict[object, list[Row]] = defaultdict(list)
        for row in dict.fromkeys(row for row, _ in self._cells):
            self._rows_by_code[row.code].append(row)
        self._cells = {key: self._with_gaps(cell) for key, cell in self._cells.items()}
        #: A strategy's targets stand together, so that filesystems can be compared.
        self.rows = [row for rows in self._rows_by_code.values() for row in rows]
        self.faults = [fault for fault in Fault if any(fault is f for _, f in self._cells)]

    @property
    def cells(self) -> list[CellResult]:
        """The cells that were tested or wanted, row by row."""
        keys = ((row, fault) for row in self.rows for fault in self.faults)
        return [self._cells[key] for key in keys if key in self._cells]

    @property
    def level(self) -> Level:
        """The answer to all that was asked, which may have been fewer faults than there are."""
        unfinished = [Level.UNKNOWN for file in self.sources if not file.complete]
        return _worst([*(cell.level for cell in self.cells), *unfinished])

    @property
    def run_status(self) -> int:
        """The exit status of ``run``, for which an unsafe strategy is a finding and no failure.

        A finding does not hide a target about which nothing could be shown: an image or mount that
        could not be tested at all, or a network, FUSE or memory target on which no simulated power cut
        counts.
        """
        if self.level is not Level.UNSAFE:
            return self.level.exit_status
        tested = {cell.row.target for cell in self.cells if cell.verdict.tested}
        in_doubt = {
            cell.row.target
            for cell in self.cells
            if cell.fault is Fault.POWER_CUT and cell.level is Level.UNKNOWN
        }
        out_of_reach = any(
            ((target.image or target.mount) and name not in tested)
            or (name in in_doubt and (is_remote(target) or why_not_durable(target)))
            for name, target in self.targets.items()
        )
        return (Level.UNKNOWN if out_of_reach else Level.SAFE).exit_status

    def level_of(self, row: Row) -> Level:
        """Whether a strategy is safe on a target under all of ``faults_of`` it."""
        levels = [self.evidence(row, fault).level for fault in self.faults_of(row)]
        # A named fault tests the code and not the storage, so its failure counts on every target.
        named = [other for f in NAMED_FAULTS for other in self._elsewhere(self.cell(row, f))]
        return _worst([*levels, *(cell.level for cell in named if cell.verdict.unsafe)])

    def faults_of(self, row: Row) -> list[Fault]:
        """Return the target's default faults, asked for or not, and any others that were asked for."""
        target = self.targets[row.target]
        own = mount_faults_of(target) if target.mount else ()
        others = [f for f in (*MOUNT_FAULTS, *NAMED_FAULTS) if f in own or (row, f) in self._cells]
        return [Fault.NONE, *DEFAULT_FAULTS, *others]

    def cell(self, row: Row, fault: Fault) -> CellResult:
        """Return what was found on the row's own target. It has no searches if nothing ran."""
        return self._cells.get((row, fault), CellResult(row, fault, []))

    def evidence(self, row: Row, fault: Fault) -> CellResult:
        """Return all that bears on a cell, including what other targets show about it."""
        cell = self.cell(row, fault)
        if fault is Fault.NONE:
            return self._with_other_controls(cell)
        if fault is Fault.POWER_CUT and (row, fault) not in self._cells:
            cell = self._from_like_images(cell)
        if cell.level is Level.UNKNOWN and not cell.gaps:
            return replace(cell, gaps=[self._missing(cell, "Not run.")])
        return cell

    def _elsewhere(self, cell: CellResult) -> list[CellResult]:
        others = (row for row in self._rows_by_code.get(cell.row.code, []) if row != cell.row)
        return [self.cell(row, cell.fault) for row in others]

    def _with_gaps(self, cell: CellResult) -> CellResult:
        if not cell.searches:
            return replace(cell, gaps=[self._missing(cell, "It was wanted, and never ran.")])
        if (gaps := gaps_of(cell, self._elsewhere(cell), self.targets)) or cell.verdict.unsafe:
            return replace(cell, gaps=gaps)
        # Another run has made up for any search that could not be made.
        return replace(cell, searches=[search for search in cell.searches if search.verdict.tested])

    def _missing(self, cell: CellResult, message: str) -> Gap:
        name = cell.row.target
        run = next(file.run for file in self.sources if name in file.targets)
        words = cell_command(run, self.targets[name], cell.row, cell.fault)
        if run.command == "crash" and run.bank:
            words += ["--size", size_argument(run.bank.size_bytes)]
        return Gap(message, shlex.join(words))

    def _with_other_controls(self, cell: CellResult) -> CellResult:
        """A failure with no fault is the code's doing, so it counts on every target.

        A network mount is the exception, since it can lose a file by itself.
        """
        borrowed = [
            search
            for other in self._elsewhere(cell)
            if not self.targets[other.row.target].mount
            for search in other.searches
            if search.engine is EngineName.LIVE
            # A cell that borrows a pass must also take any scenario that could not be tested.
            and (
                search.verdict.unsafe
                or ((search.verdict.tested or search.scenario) and not cell.searches)
            )
        ]
        if not borrowed and cell.searches:
            return cell
        return self._with_gaps(CellResult(cell.row, cell.fault, [*cell.searches, *borrowed]))

    def _from_like_images(self, cell: CellResult) -> CellResult:
        """Power cuts that the same run made on an image of a like mount stand for the target's own."""
        target = self.targets[cell.row.target]
        images = dict.fromkeys(
            name
            for file in self.sources
            if cell.row.target in file.targets
            for name, other in file.targets.items()
            if other.image and recovers_alike(target, other)
        )
        twins = [self.cell(cell.row._replace(target=name), cell.fault) for name in images]
        searches = [search for twin in twins for search in twin.searches]
        return replace(cell, searches=searches, gaps=[gap for twin in twins for gap in twin.gaps])
