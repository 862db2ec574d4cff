"""The `tailrace` command."""

import gc
import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from . import logs
from .cli.bench import bench
from .cli.generate import generate, run_batch
from .cli.interrupts import repeat_dropped_exits
from .cli.launch_line import ServeCommand
from .cli.quantize import quantize
from .cli.serve import serve
from .errors import TailraceError

cli = typer.Typer(
    help="An inference server for language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich cuts long flags short, and takes [ray] for markup
)
cli.command(cls=ServeCommand)(serve)
for command in (generate, run_batch, quantize):
    cli.command()(command)
cli.command(context_settings={"allow_extra_args": True})(bench)  # typer would print a second key


def _print_version(asked: bool) -> None:
    if asked:
        print(version("tailrace"))
        raise typer.Exit


@cli.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None: ...


def main() -> None:
    if os.environ.get("TAILRACE_PORT", "").startswith("tcp://"):
        del os.environ["TAILRACE_PORT"]  # Kubernetes sets this for a service named tailrace
    gc.set_threshold(20_000)  # imports leave little garbage, and looking for it slows a start
    logs.configure("text")
    repeat_dropped_exits()
    try:
        cli(prog_name="tailrace")
    except TailraceError as error:
        if logs.are_json():
            logging.getLogger(__package__).error("%s", error)
            sys.exit(1)
        sys.exit(f"Error: {error}")
