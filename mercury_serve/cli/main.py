"""The entry points of `mercury` and `mercury-opt`."""

import io
import sys
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mercury_engines import MercuryError
from mercury_serve import __version__
from mercury_serve.cli.batch.command import batch
from mercury_serve.cli.bench import bench
from mercury_serve.cli.build import build
from mercury_serve.cli.chat.command import chat
from mercury_serve.cli.convert.command import convert
from mercury_serve.cli.doctor import doctor
from mercury_serve.cli.eval.command import evaluate
from mercury_serve.cli.key import key
from mercury_serve.cli.optimize import optimize
from mercury_serve.cli.output import note
from mercury_serve.cli.serve.command import serve
from mercury_serve.cli.serve.flags import split_flags
from mercury_serve.cli.serve.logs import asks_for_json
from mercury_serve.cli.simulate import simulate
from mercury_serve.logs import print_only_json
from mercury_serve.protocol.errors import ApiError


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses two values for an option that takes one. By default, the last would silently win."""
        for option in self.params:
            is_single = not (option.multiple or getattr(option, "is_flag", True))
            if is_single and len(_values(option.opts, args)) > 1:
                message = "it is given twice, and takes one value"
                raise typer.BadParameter(message, ctx, param_hint=option.opts[0])
        return super().parse_args(ctx, args)


class _ServeCommand(_Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if asks_for_json(args):
            print_only_json()
        declared = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            for name in (*option.opts, *option.secondary_opts)
        }
        own, ctx.obj = split_flags(args, declared)
        return super().parse_args(ctx, own)


def _values(names: list[str], args: list[str]) -> set[str]:
    apart = {value for name, value in pairwise(args) if name in names}
    joined = (arg.partition("=") for arg in args)
    return apart | {value for name, equals, value in joined if equals and name in names}


_typer = partial(
    typer.Typer, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app = _typer(no_args_is_help=True)
app.command(cls=_ServeCommand)(serve)
for command in (chat, convert, build, optimize, batch, bench, simulate, doctor, key):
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
    alone = _typer()
    alone.command(cls=_Command)(optimize)
    _run(alone, "mercury-opt")


def _run(commands: typer.Typer, name: str) -> None:
    # An answer may contain characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        commands(prog_name=name)
    except (MercuryError, ApiError) as error:
        note(f"error: {error}")
        sys.exit(1)
