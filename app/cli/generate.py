"""`tailrace generate` and `tailrace run-batch`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..config import EngineSettings
from ..errors import TailraceError
from .flags import with_settings

if TYPE_CHECKING:
    from ..generation.service import Service

_DEFAULT_TOKENS = 256  # the API's 16 would be too few to read

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what the output holds, instead of resuming.")
]


@with_settings
def generate(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
    source: Annotated[
        Path | None, typer.Option("--input", help="JSON Lines, a request on each; - is stdin.")
    ] = None,
    target: Annotated[
        Path | None, typer.Option("--output", help="Where the answers go. Default: stdout.")
    ] = None,
    overwrite: Overwrite = False,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens to write.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Share of probability to keep.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the text; may be repeated.")] = None,
    *,
    engine: EngineSettings,
) -> None:
    """Continue PROMPT, or answer a file of requests."""
    fields = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "stop": stop,
    }
    if prompt is not None and not source and not target and not overwrite:
        _stream(model, engine, fields, prompt, chat)
    elif source and prompt is None and not chat:
        from .batch.run import answer_file

        answer_file(model, engine, source, target, fields, overwrite=overwrite)
    else:
        raise TailraceError("Give either PROMPT, or --input FILE.jsonl and perhaps --output.")


@with_settings
def run_batch(
    source: Annotated[
        str, typer.Option("--input-file", "-i", help="OpenAI's batch lines; - is stdin.")
    ],
    target: Annotated[
        str, typer.Option("--output-file", "-o", help="Where the answers go; - is stdout.")
    ],
    model: Annotated[str, typer.Option(help="A hub id or a folder.")],
    overwrite: Overwrite = False,
    *,
    engine: EngineSettings,
) -> None:
    """Answer a file in OpenAI's batch format."""
    from .batch.run import answer_file

    if any(name.startswith(("http://", "https://")) for name in (source, target)):
        raise TailraceError("run-batch takes files, not URLs; give - and pipe through curl.")
    paths = Path(source), Path(target)
    answer_file(model, engine, *paths, {}, overwrite=overwrite, only_openai=True)


def _stream(
    model: str, engine: EngineSettings, fields: dict[str, Any], prompt: str, chat: bool
) -> None:
    from ..api.http.body import validate
    from ..api.openai.chat import ChatRequest
    from ..api.openai.completions import CompletionRequest
    from ..api.openai.offline import stream_text
    from .foreground import run_with_model

    body = (
        validate(fields | {"messages": [{"role": "user", "content": prompt}]}, ChatRequest)
        if chat
        else validate(fields | {"prompt": prompt}, CompletionRequest)
    )

    async def write(service: "Service") -> None:
        prompts, options = await body.prepare(service)
        options = dataclasses.replace(options, fallback_max_tokens=_DEFAULT_TOKENS)
        async for piece in stream_text(service, prompts, options):
            sys.stdout.buffer.write(piece.encode(sys.stdout.encoding, "replace"))
            sys.stdout.buffer.flush()
        print()

    run_with_model(model, engine, write)
