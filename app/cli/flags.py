"""Turns settings classes into command-line flags."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ..config import Settings, flag_name


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a Settings class with a flag for each of its fields."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        if isinstance(kind, type) and issubclass(kind, Settings):
            groups[name] = kind
            parameters += map(_flag, dataclasses.fields(kind))
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, kind in groups.items():
            values[name] = kind(**{f.name: values.pop(f.name) for f in dataclasses.fields(kind)})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    names = [flag_name(field.name), *field.metadata["aliases"]]
    variables = ["TAILRACE_" + name[2:].upper().replace("-", "_") for name in names]
    if not field.repr:  # a secret, which the command reads itself: typer would split it at spaces
        variables = []
    if field.type is bool:
        names[0] += "/--no-" + names[0][2:]
    text = field.metadata["help"]
    option = typer.Option(*names, envvar=variables, help=text, hidden=not text, show_envvar=False)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[field.type, option],
    )
