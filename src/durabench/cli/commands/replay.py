"""``durabench replay``."""

from pathlib import Path
from typing import Annotated

import typer

_SHOWN_OPERATIONS = 40
_WIDEST_NAME = 60


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A result file.")],
    state_id: Annotated[
        str,
        typer.Argument(metavar="ID", help="A state's id, as a failure or outcomes.csv gives it."),
    ],
    keep: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Leave a copy of the files in this new folder."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help=f"Show every operation, not the last {_SHOWN_OPERATIONS}.")
    ] = False,
) -> None:
    """Rebuild one crash state, and show what came before the fault and what it left."""
    from durabench.commands.replay import replay
    from durabench.report.sections.source_lines import lines_before_fault
    from durabench.report.wording import printable

    state = replay(file, state_id, keep)
    outcome = state.outcome
    shown = _latest(state.operations, everything)
    made_by = _latest(lines_before_fault(outcome, state.events), everything)
    width = min(max((len(name) for name, _ in state.files), default=0), _WIDEST_NAME)
    detail = f": {outcome.detail}" if outcome.detail else ""
    lines = [
        f"State {outcome.id}: {outcome.verdict}{detail}",
        f"{outcome.strategy} on {outcome.filesystem}, {outcome.fault} ({outcome.engine} engine)",
        outcome.point,
        *([f"Scenario: {outcome.scenario}"] if outcome.scenario else []),
        "",
        "Before the fault:",
        *(f"  {line}" for line in shown),
        *(["", "The lines of your code that made those calls:"] if made_by else []),
        *(f"  {line}" for line in made_by),
        "",
        "Files afterwards:",
        *([f"  {name:<{width}}  {what}" for name, what in state.files] or ["  none"]),
    ]
    if keep:
        lines += ["", f"Copied to {keep}"]
    typer.echo("\n".join(map(printable, lines)))


def _latest(operations: list[str], everything: bool) -> list[str]:
    shown = operations if everything else operations[-_SHOWN_OPERATIONS:]
    hidden = len(operations) - len(shown)
    return [f"({hidden} earlier operations: see --all)", *shown] if hidden else shown
