"""The report as one HTML file that needs no network and runs no script."""

import base64
import re
from dataclasses import dataclass

import jinja2

from durabench.records.cells import CellResult
from durabench.records.safety import Safety
from durabench.report.analysis.advice import Advice
from durabench.report.analysis.failures import Failure, failures
from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.blocks import Bullets, Code, Line, Table
from durabench.report.labels import cell_title, coverage, row_name, verdict_words
from durabench.report.load.results import Results
from durabench.report.render.plots.galleries import comparison_galleries, trend_galleries
from durabench.report.sections.answers import answers
from durabench.report.sections.recovery import ENGINES_LEGEND
from durabench.report.sections.timelines import timeline
from durabench.report.sections.timings import headline, setup_section, timing_section
from durabench.report.sections.warnings import cautions, unfinished, warnings_section
from durabench.report.wording import FAULT_NAMES, printable, target_title


@dataclass(frozen=True)
class _GridCell:
    finding: CellResult
    anchor: str
    failures: list[Failure]

    @property
    def opens(self) -> bool:
        return bool(self.failures or self.finding.gaps)


def html_page(results: Results, job: TrainingJob = DEFAULT_JOB) -> str:
    advice = Advice(results)
    return (
        _environment()
        .get_template("page.html")
        .render(
            headline=headline(results),
            alerts=unfinished(results),
            answers=answers(advice, job),
            warnings=warnings_section(cautions(results)),
            comparisons=comparison_galleries(advice),
            timings=timing_section(advice),
            grid=advice.safety,
            grid_rows=_grid_rows(advice.safety),
            trends=trend_galleries(advice),
            setup=setup_section(results),
        )
    )


def _grid_rows(grid: Safety) -> list[list[_GridCell]]:
    findings = [[grid.cell(row, fault) for fault in grid.faults] for row in grid.rows]
    return [
        [_GridCell(finding, f"cell-{number}-{finding.fault}", failures(finding)) for finding in row]
        for number, row in enumerate(findings, start=1)
    ]


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("durabench.report.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    for kind in (Line, Bullets, Code, Table):
        environment.tests[kind.__name__] = lambda block, kind=kind: isinstance(block, kind)
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    environment.filters["around_flags"] = re.compile(r"(?<!\S)(--[a-z][a-z-]*)").split
    helpers = (cell_title, coverage, row_name, verdict_words, target_title, timeline)
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.globals |= {"FAULT_NAMES": FAULT_NAMES, "ENGINES_LEGEND": ENGINES_LEGEND}
    return environment
