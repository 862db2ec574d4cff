"""The `tailrace` command."""

import logging
import os
import sys

import typer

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
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        cli(prog_name="tailrace")
    except TailraceError as error:
        sys.exit(f"Error: {error}")
