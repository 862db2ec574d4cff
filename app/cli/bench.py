"""`tailrace bench`."""

import dataclasses
import json
from typing import Annotated

import typer

from ..bench.workloads import GPU_WORKLOADS, WORKLOADS
from ..config import keys_from_environment
from ..errors import TailraceError


def bench(
    context: typer.Context,
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"One of {', '.join(WORKLOADS)}; may be repeated. Default: single."),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="Several take turns. Default: the first that the server lists."),
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Default: TAILRACE_API_KEY.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure an OpenAI-compatible server. --workload all runs the first five workloads."""
    import rich
    import uvloop

    from ..bench.client import measure
    from ..bench.report import table

    if context.args:
        raise TailraceError("bench takes one URL and one --api-key.")
    api_key = api_key or next(iter(keys_from_environment() or ()), None)
    asked = ",".join(workload or ["single"]).split(",")
    names = [name for item in asked for name in (GPU_WORKLOADS if item == "all" else [item])]
    for name in names:
        if name not in WORKLOADS:
            raise TailraceError(
                f"There is no workload {name!r}; choose from {', '.join(WORKLOADS)}."
            )
    results = uvloop.run(measure(url, names, model, api_key))
    if as_json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        rich.print(table(results))
