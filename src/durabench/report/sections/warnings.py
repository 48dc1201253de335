"""Warnings about a run that did not finish, and about measurements that should not be trusted."""

from durabench.records.results import RECORDS_MISSING, ResultFile
from durabench.records.schema import Note
from durabench.report.blocks import Bullets, Line, Section, Tone
from durabench.report.load.results import Results


def incomplete_run_lines(results: Results) -> list[Line]:
    """Return a line for each run that did not finish. A report shows these above everything else."""
    return [
        Line(_why_incomplete(file), lead="Incomplete.", tone=Tone.DOUBTFUL)
        for file in results.sources
        if not file.complete
    ]


def _why_incomplete(file: ResultFile) -> str:
    if file.status == RECORDS_MISSING:
        return (
            f"Records are missing from {file.path.name}, and one of them may have been a failure. "
            "Copy the file again from where it was made, or repeat the run."
        )
    return (
        f"The run in {file.path.name} {'failed' if file.status == 'failed' else 'was cut short'}"
        ". What it had not finished counts as untested. Run it again to the end."
    )


def warnings_section(notes: list[Note]) -> list[Section]:
    lines = [Line(f"{note.message} {note.remedy}".strip()) for note in notes]
    return [Section("Warnings", [Bullets(lines)])] if lines else []
