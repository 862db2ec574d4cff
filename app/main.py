"""The `tailrace` command."""

import logging
import os
import sys

import typer

from . import logs
from .cli.bench import bench
from .cli.generate import generate
from .cli.quantize import quantize
from .cli.serve import serve
from .errors import TailraceError

cli = typer.Typer(
    help="An inference server for language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (serve, generate, quantize, bench):
    cli.command()(command)


def main() -> None:
    if os.environ.get("TAILRACE_PORT", "").startswith("tcp://"):
        del os.environ["TAILRACE_PORT"]  # Kubernetes sets this for a service named tailrace
    logs.configure("text")
    try:
        cli(prog_name="tailrace")
    except TailraceError as error:
        if logs.are_json():
            logging.getLogger(__package__).error("%s", error)
            sys.exit(1)
        sys.exit(f"Error: {error}")
