"""The report as one HTML file that needs no network and runs no script."""

import base64
import re
from dataclasses import dataclass

import jinja2

from durabench.records.cells import CellResult
from durabench.records.safety import Safety
from durabench.report.analysis.coverage import search_groups
from durabench.report.analysis.failures import Failure, failures
from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.analysis.warnings import all_warnings
from durabench.report.blocks import Bullets, Code, Line, Table
from durabench.report.labels import (
    FAULT_NAMES,
    cell_title,
    parties,
    row_name,
    target_title,
    verdict_words,
)
from durabench.report.load.results import Results
from durabench.report.render.plots.galleries import strategy_galleries, trend_galleries
from durabench.report.sections.answers import answers
from durabench.report.sections.coverage import coverage_words, searched_section
from durabench.report.sections.failures import (
    code_to_add,
    failure_facts,
    failure_headline,
    replay_command,
)
from durabench.report.sections.recovery import ENGINES_LEGEND
from durabench.report.sections.safety import conclusion_lines
from durabench.report.sections.setup import headline, setup_section
from durabench.report.sections.timelines import timeline
from durabench.report.sections.timings import timing_section
from durabench.report.sections.warnings import incomplete_run_lines, warnings_section
from durabench.report.wording import printable

_FLAG = re.compile(r"(?<!\S)(--[a-z][a-z-]*)")
#: The functions that the templates call.
_HELPERS = (
    *(cell_title, coverage_words, search_groups, row_name, target_title, verdict_words),
    *(code_to_add, failure_facts, failure_headline, parties, replay_command, timeline),
)


@dataclass(frozen=True)
class _GridEntry:
    """A cell as the page's recovery grid shows it, with the panel that it opens."""

    cell: CellResult
    #: The HTML id of the panel.
    anchor: str
    failures: list[Failure]

    @property
    def has_panel(self) -> bool:
        return bool(self.failures or self.cell.gaps)


def html_page(results: Results, job: TrainingJob = DEFAULT_JOB) -> str:
    return (
        _environment()
        .get_template("page.html")
        .render(
            headline=headline(results),
            alerts=incomplete_run_lines(results),
            conclusion=conclusion_lines(results),
            answers=answers(results, job),
            warnings=warnings_section(all_warnings(results)),
            strategy_galleries=strategy_galleries(results),
            timings=timing_section(results),
            safety=results.safety,
            grid_rows=_grid_rows(results.safety),
            searched=searched_section(results.safety),
            trend_galleries=trend_galleries(results),
            setup=setup_section(results),
        )
    )


def _grid_rows(safety: Safety) -> list[list[_GridEntry]]:
    rows = [[safety.cell(row, fault) for fault in safety.faults] for row in safety.rows]
    return [
        [_GridEntry(cell, f"cell-{number}-{cell.fault}", failures(cell)) for cell in cells]
        for number, cells in enumerate(rows, start=1)
    ]


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("durabench.report.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup is a subclass of str. It is left alone, because its line breaks are the template's.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    for kind in (Line, Bullets, Code, Table):
        environment.tests[kind.__name__] = lambda block, kind=kind: isinstance(block, kind)
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    environment.filters["split_around_flags"] = _FLAG.split
    environment.globals |= {helper.__name__: helper for helper in _HELPERS}
    environment.globals |= {"FAULT_NAMES": FAULT_NAMES, "ENGINES_LEGEND": ENGINES_LEGEND}
    return environment
