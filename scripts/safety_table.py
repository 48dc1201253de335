"""Crashes every library under every fault, and prints the table that docs/libraries.md holds.

Exits with 0 whatever the verdicts, with 2 for bad input, or with 3 if a cell could not be tested.
"""

import argparse
import importlib
import importlib.metadata
import multiprocessing
import multiprocessing.connection
import os
import platform
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import fix_rows

from durabench.cli import app
from durabench.records.cells import CellResult, Level, SearchResult
from durabench.records.errors import BadInputError
from durabench.records.schema import Outcome
from durabench.records.sizes import format_size, parse_size
from durabench.records.verdicts import Fault, Verdict, worst
from durabench.report.analysis.failures import failures
from durabench.report.labels import verdict_words
from durabench.report.load.results import load_results
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.registry import resolve

STRATEGIES = [name for name in LIBRARIES if name != "safetensors"]
DISTRIBUTIONS = (
    *("accelerate", "fsspec", "lightning", "pytorch-ignite"),
    *("safetensors", "torch", "transformers"),
)
MANUAL_PAGE = Path(__file__).resolve().parents[1] / "docs/libraries.md"
TABLE_START = "<!-- scripts/safety_table.py writes from here -->"
TABLE_END = "<!-- to here -->"
NOT_MEASURED = "not measured"
VERDICT_STATUSES = {level.exit_status for level in Level}
BAD_INPUT_STATUS, INTERRUPTED_STATUS = 2, 130
#: The verdicts that leave no checkpoint at all. More crash states could add little to these.
TOTAL_LOSSES = (Verdict.CORRUPT, Verdict.LOST)
#: Each cell in progress holds a few processes that have loaded torch.
MOST_JOBS_BY_DEFAULT = 4
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Column:
    """A column of the table: one fault, and the searches that test it."""

    title: str
    fault: Fault
    #: The flags of each search. A cell gets the next one only while it shows no total loss.
    searches: tuple[str, ...]


def power_cut(title: str, flag: str) -> Column:
    searches = (f"{flag} --max-states=15", f"{flag} --max-states=60 --seed=1")
    return Column(f"Power cut, {title}", Fault.POWER_CUT, searches)


COLUMNS = {
    # By default, the model tries a kill at every call, except in the middle of a series of writes.
    "kill": Column("Kill", Fault.KILL, ("--engine=live --max-states=12", "--engine=model")),
    # No library plans this many errors, so the second search tries them all.
    "io-error": Column("I/O error", Fault.IO_ERROR, ("--max-states=12", "--max-states=1000")),
    "ext4": power_cut("ext4", "--fs=ext4"),
    "xfs": power_cut("XFS", "--fs=xfs"),
    "btrfs": power_cut("btrfs", "--fs=btrfs"),
    "model": power_cut("model", "--engine=model"),
}
TITLES = {key: column.title for key, column in COLUMNS.items()} | {
    fix_rows.TIME: "Save time ÷ stock"
}

#: A strategy's name, and a key of ``TITLES``.
Place = tuple[str, str]
Cells = dict[Place, CellResult]


def is_fix(place: Place) -> bool:
    return place[0].endswith(fix_rows.SUFFIX)


def has_cell(place: Place) -> bool:
    return place[1] in COLUMNS or is_fix(place)


def stage_elsewhere(directory: Path) -> None:
    """Put ``TMPDIR`` on another filesystem, as it is when checkpoints go to a network or data disk."""
    for folder in (tempfile.gettempdir(), "/dev/shm"):
        if os.access(folder, os.W_OK) and os.stat(folder).st_dev != directory.stat().st_dev:
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            return
    raise BadInputError(f"Set TMPDIR to a folder on another filesystem than that of {directory}.")


def durabench(*arguments: str, log: Path | None = None, cwd: Path = Path()) -> int | None:
    """Run the command in a fork, since importing a library again takes longer than most searches."""

    def command() -> None:
        if log:
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        os.chdir(cwd)
        sys.argv = ["durabench", *arguments]
        app.main()

    child = FORK.Process(target=command)
    child.start()
    child.join()
    return child.exitcode


def cell_in(folder: Path, fault: Fault) -> CellResult:
    safety = load_results(sorted(folder.glob("*.jsonl"))).safety
    (cell,) = (cell for cell in safety.cells if cell.fault is fault)
    return cell


def failed_a_close(outcome: Outcome, search: SearchResult) -> bool:
    """Return whether the fault was an error from ``close``, which a local disk seldom gives."""
    trial = search.trials.get(outcome.trial)
    if outcome.fault is not Fault.IO_ERROR or trial is None:
        return False
    return any(e.position == outcome.position and e.action == "close" for e in trial.events)


def verdict_apart_from_close(cell: CellResult) -> Verdict:
    return worst(
        outcome.verdict
        for search in cell.searches
        for outcome in search.outcomes
        if not failed_a_close(outcome, search)
    )


def folder_of(place: Place, out: Path, finished: bool = True) -> Path:
    return out / (".".join(place) + ("" if finished else ".partial"))


def measure(place: Place, options: argparse.Namespace) -> None:
    """Run a cell's searches. This is a process of its own, which exits with 2 if one goes wrong.

    The cell's folder gets its final name only when every search has ended, so that a later run never
    reads half a cell.
    """
    strategy, column = place[0], COLUMNS[place[1]]
    partial = folder_of(place, options.out, finished=False)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for number, flags in enumerate(column.searches, 1):
        result = partial.absolute() / f"{number}.jsonl"
        status = durabench(
            *("crash", f"--strategy={strategy}", f"--fault={column.fault}"),
            *(f"--size={options.size}", f"--out={result}", *flags.split()),
            log=partial / "log.txt",
            # With no directory named, the verdict is about the library and not about this disk.
            cwd=options.dir,
        )
        # An unsafe or an unknown cell belongs in the table, and is no error.
        if status not in VERDICT_STATUSES or not result.exists():
            sys.exit(BAD_INPUT_STATUS)
        cell = cell_in(partial, column.fault)
        if not all(search.file.complete for search in cell.searches):
            sys.exit(BAD_INPUT_STATUS)
        if not cell.verdict.tested:
            return  # The folder stays partial, so that a later run tries this cell again.
        if verdict_apart_from_close(cell) in TOTAL_LOSSES:
            break
    partial.rename(folder_of(place, options.out))


def measure_quietly(place: Place, options: argparse.Namespace) -> None:
    """Measure a cell, and leave it to the parent to say that the run was interrupted."""
    try:
        measure(place, options)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)


def measured_cells(places: list[Place], options: argparse.Namespace) -> Cells:
    """Return the cells, measuring several at once of those that no earlier run has left."""
    waiting = [place for place in places if not folder_of(place, options.out).exists()]
    running: dict[Place, multiprocessing.process.BaseProcess] = {}
    total = len(waiting)
    try:
        while waiting or running:
            while waiting and len(running) < options.jobs:
                place = waiting.pop(0)
                print(f"{total - len(waiting)}/{total}", *place, file=sys.stderr, flush=True)
                resolve(place[0])
                child = FORK.Process(target=measure_quietly, args=(place, options))
                child.start()
                running[place] = child
            multiprocessing.connection.wait([child.sentinel for child in running.values()])
            for place in [place for place, child in running.items() if not child.is_alive()]:
                if running.pop(place).exitcode:
                    log = folder_of(place, options.out, finished=False) / "log.txt"
                    raise BadInputError(
                        f"A search did not end well. See {log}. "
                        f"To go on from here, add: --out {options.out}"
                    )
    finally:
        for child in running.values():
            child.join()
    return {place: stored_cell(place, options) for place in places}


def stored_cell(place: Place, options: argparse.Namespace) -> CellResult:
    """Read a cell from its folder, and refuse one that an earlier run measured in another way."""
    folder = folder_of(place, options.out, finished=folder_of(place, options.out).exists())
    cell = cell_in(folder, COLUMNS[place[1]].fault)
    for search in cell.searches:
        versions = search.file.run.machine.libraries
        same_size = search.outcomes[0].size_bytes == parse_size(options.size)
        if not same_size or any(versions.get(n, v) != v for n, v in installed_versions().items()):
            raise BadInputError(f"{folder} has another size or other versions. Use a new --out.")
    return cell


def entry(cell: CellResult) -> str:
    """Return the words for a cell. They set apart a verdict that only an error at ``close`` gave."""
    # Each search of an engine starts again from the likeliest states, so their counts cannot be added.
    widest = max(cell.searches, key=lambda search: search.tried)
    count = f"({widest.tried} of {widest.total})"
    otherwise = verdict_apart_from_close(cell)
    if cell.verdict.unsafe and otherwise is not cell.verdict:
        return f"{cell.verdict} if `close` fails, else {otherwise} {count}"
    if cell.verdict in TOTAL_LOSSES or not cell.verdict.tested:
        return verdict_words(cell)
    return f"{verdict_words(cell)} {count}"


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in DISTRIBUTIONS:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def conditions(size: str) -> str:
    """Return the sentence under the table, which says what its cells were measured with."""
    versions = [f"{name} {version}" for name, version in installed_versions().items()]
    system = f"{platform.system()} {platform.release().partition('-')[0]}"
    python = ".".join(platform.python_version_tuple()[:2])
    bank = format_size(parse_size(size))
    return (
        f"Measured with a {bank} bank on {system} and Python {python}, with {', '.join(versions)}."
    )


def table(entries: dict[Place, str], strategies: list[str], columns: list[str]) -> list[str]:
    rows = [["Strategy", *(TITLES[column] for column in columns)]]
    for name in strategies:
        places = [(name, column) for column in columns]
        words = [entries.get(place, NOT_MEASURED) if has_cell(place) else "" for place in places]
        rows.append([f"`{name}`", *words])
    return markdown(rows)


def causes_table(cells: Cells) -> list[str]:
    rows = [["Strategy", "Cells", "Likely cause", "Replay the first"]]
    for (name, cause), alike in by_cause(cells).items():
        command = f'`make safety-table ARGS="{name} {alike[0]}"`'
        rows.append([f"`{name}`", ", ".join(alike), cause.replace("|", "\\|"), command])
    return markdown(rows)


def split_page(page: Path) -> tuple[str, str, str]:
    """Return a page's text before its table, the table with its conditions, and the text after."""
    try:
        before, _, rest = page.read_text(encoding="utf-8").partition(TABLE_START)
    except OSError as error:
        raise BadInputError(f"Cannot read {page}: {error.strerror}.") from None
    inside, end, after = rest.partition(TABLE_END)
    if not end:
        raise BadInputError(f"{page} needs the lines {TABLE_START} and {TABLE_END}.")
    return before, inside, after


def entries_to_keep(page: Path, places: list[Place], size: str) -> dict[Place, str]:
    """Return the page's entries that this run does not replace. They must share its conditions."""
    _, inside, _ = split_page(page)
    headers, *rows = [
        [words.strip() for words in line.strip("|").split("|")]
        for line in inside.splitlines()
        if line.startswith("|")
    ] or [[]]
    keys = {title: key for key, title in TITLES.items()}
    kept = {}
    for name, *entries in rows:
        for title, words in zip(headers[1:], entries, strict=False):
            place = name.strip("`"), keys.get(title, "")
            if (
                place[0] in STRATEGIES
                and place[1]
                and place not in places
                and words not in (NOT_MEASURED, "")
            ):
                kept[place] = words
    if kept and conditions(size) not in inside:
        raise BadInputError(
            f"The other cells of {page} were measured under other conditions. "
            f"Update the whole table. This run would say: {conditions(size)}"
        )
    return kept


def update_page(page: Path, entries: dict[Place, str], size: str) -> None:
    kept = entries_to_keep(page, list(entries), size)
    before, _, after = split_page(page)
    lines = [*table(kept | entries, STRATEGIES, list(TITLES)), "", conditions(size)]
    inside = "\n".join([TABLE_START, "", *lines, "", TABLE_END])
    page.write_text(before + inside + after, encoding="utf-8")


def markdown(rows: list[list[str]]) -> list[str]:
    headers, *body = rows
    return [f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *body]]


def by_cause(cells: Cells) -> dict[tuple[str, str], list[str]]:
    """Return, for each strategy and reason, the columns in which it failed or is unknown."""
    found = defaultdict(list)
    for (name, column), cell in cells.items():
        for reason in reasons(cell):
            found[name, reason].append(column)
    return found


def reasons(cell: CellResult) -> list[str]:
    """Say why a cell is not safe: the cause of its worst failure, or else its gaps."""
    if not cell.verdict.unsafe:
        return [gap.message for gap in cell.gaps]
    failure = failures(cell)[0]
    return [failure.cause.explanation if failure.cause else failure.outcome.detail]


def replay(cell: CellResult) -> int:
    for failure in failures(cell):
        if failure.replayable:
            return durabench("replay", str(failure.search.file.path), failure.outcome.id) or 0
    print("This search kept no unsafe state to replay.")
    return 0


def names_among(choices: Collection[str]) -> Callable[[str], list[str]]:
    """Return a parser for a list of some of these names, with commas between them."""

    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(choices)}")
        return list(dict.fromkeys(text.split(",")))

    return parse


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="?",
        type=names_among(STRATEGIES),
        help="only these strategies, with commas between them",
    )
    parser.add_argument(
        "columns",
        nargs="?",
        type=names_among(TITLES),
        help=f"only these of {', '.join(TITLES)}; a single cell is replayed too",
    )
    parser.add_argument("--update", action="store_true", help="write the cells into the page")
    parser.add_argument(
        "--page", type=Path, default=MANUAL_PAGE, help="docs/libraries.md by default"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(len(os.sched_getaffinity(0)), MOST_JOBS_BY_DEFAULT),
        help="how many cells to measure at once",
    )
    parser.add_argument("--dir", type=Path, default=Path(), help="where to crash them")
    parser.add_argument("--size", default="1MiB", help="the bank's size")
    parser.add_argument(
        "--out",
        type=Path,
        help="the folder for results, a new one in results/ by default; "
        "cells that it already holds are not measured again",
    )
    options = parser.parse_args()
    if not options.dir.is_dir():
        parser.error(f"{options.dir} is not a directory")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        (options.out or Path("results")).mkdir(parents=True, exist_ok=True)
        options.out = options.out or Path(
            os.path.relpath(tempfile.mkdtemp(prefix="safety-", dir="results"))
        )
    except OSError as error:
        parser.error(f"cannot make {error.filename}: {error.strerror}. Name a folder with --out")
    return options


def main() -> int:
    options = parse_options()
    strategies, columns = options.rows or STRATEGIES, options.columns or list(TITLES)
    places = list(filter(has_cell, product(strategies, columns)))
    # These are imported once here, so that no fork has to import them again.
    for module in ("cli.running", "report.render.terminal", "runs.planning"):
        importlib.import_module(f"durabench.{module}")
    try:
        footer = conditions(options.size)
        if options.update:
            # A page that cannot take these cells is refused before the time goes into them.
            entries_to_keep(options.page, places, options.size)
        stage_elsewhere(options.dir)
        cells = measured_cells([place for place in places if not is_fix(place)], options)
        entries = {place: entry(cell) for place, cell in cells.items()}
        # These go one at a time, since each of their searches uses every core, and a timing needs quiet.
        for place in filter(is_fix, places):
            entries[place] = fix_rows.entry(*place, options.size, options.dir, options.out)
        if options.update:
            update_page(options.page, entries, options.size)
    except BadInputError as error:
        print(error, file=sys.stderr)
        return BAD_INPUT_STATUS
    except KeyboardInterrupt:
        print(f"Interrupted. To go on from here, add: --out {options.out}", file=sys.stderr)
        return INTERRUPTED_STATUS
    lines = [*table(entries, strategies, columns), "", footer, "", *causes_table(cells), ""]
    print("\n".join(lines), flush=True)
    if not options.rows:
        (options.out / "table.md").write_text("\n".join(lines), encoding="utf-8")
        print(f"Written to {options.out / 'table.md'}")
    if fix_rows.UNKNOWN in entries.values() or any(not c.verdict.tested for c in cells.values()):
        return Level.UNKNOWN.exit_status
    return replay(cells[places[0]]) if len(places) == len(cells) == 1 else 0


if __name__ == "__main__":
    sys.exit(main())
