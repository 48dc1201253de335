"""Puts the commands together, and turns errors and signals into messages and exit statuses.

Each module in ``cli/commands`` is the command of that name. It defines ``command``: a function, or a
``typer.Typer`` of subcommands. It imports torch and pandas only inside functions, so ``--help`` is quick.
"""

import importlib
import pkgutil
import signal
import sys
from typing import Annotated

import typer

from durabench.cli import commands
from durabench.records.errors import BadInputError, UntestableError

#: ``--help`` lists these commands first, and the rest in alphabetical order.
_FIRST = ("run", "crash", "report", "doctor")
_BAD_INPUT_STATUS, _UNTESTABLE_STATUS = 2, 3


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"durabench {version('durabench')}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def build() -> typer.Typer:
    app = typer.Typer(
        help="Time checkpoint saves, crash them, and see what comes back.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_before_any_command)
    found = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    for module in [*(name for name in _FIRST if name in found), *sorted(found - set(_FIRST))]:
        command = importlib.import_module(f"{commands.__name__}.{module}").command
        name = module.replace("_", "-")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    # These signals raise KeyboardInterrupt as Ctrl-C does, so that every context manager cleans up.
    # One that is ignored, as under nohup, stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        build()(prog_name="durabench")
    except (BadInputError, UntestableError) as error:
        print(f"durabench: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT_STATUS if isinstance(error, BadInputError) else _UNTESTABLE_STATUS)
