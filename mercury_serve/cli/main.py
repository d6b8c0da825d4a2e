"""The entry point."""

import io
import sys
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mercury_engines import MercuryError
from mercury_serve import __version__
from mercury_serve.cli import (
    batch,
    bench,
    build,
    chat,
    convert,
    doctor,
    key,
    optimize,
    serve,
    simulate,
)
from mercury_serve.cli.eval import evaluate
from mercury_serve.cli.output import note
from mercury_serve.protocol.errors import ApiError


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An option that takes one value is refused if it gets two, where the last would silently win."""
        for option in self.params:
            is_single = not (option.multiple or getattr(option, "is_flag", True))
            if is_single and len(_values(option.opts, args)) > 1:
                raise typer.BadParameter(
                    "it is given twice, and takes one value", ctx, param_hint=option.opts[0]
                )
        return super().parse_args(ctx, args)


def _values(names: list[str], args: list[str]) -> set[str]:
    apart = {value for name, value in pairwise(args) if name in names}
    return apart | {
        arg.partition("=")[2] for arg in args if "=" in arg and arg.partition("=")[0] in names
    }


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    serve.serve,
    chat.chat,
    convert.convert,
    build.build,
    optimize.optimize,
    batch.batch,
    bench.bench,
    simulate.simulate,
    doctor.doctor,
    key.key,
):
    app.command(cls=_Command)(command)
app.command("eval", cls=_Command)(evaluate)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _mercury(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Mercury Serve: an inference service for diffusion language models."""


def main() -> None:
    _run(app, "mercury")


def optimize_main() -> None:
    alone = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    alone.command(cls=_Command)(optimize.optimize)
    _run(alone, "mercury-opt")


def _run(commands: typer.Typer, name: str) -> None:
    # An answer may hold any character, whatever the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        commands(prog_name=name)
    except (MercuryError, ApiError) as error:
        note(f"error: {error}")
        sys.exit(1)
