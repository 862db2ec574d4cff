"""`tailrace serve`."""

import dataclasses
import logging
import signal
import socket
import sys
from typing import Annotated

import typer

from ..config import EngineSettings, ServerSettings, keys_from_environment
from ..errors import StartupError
from .flags import with_settings

log = logging.getLogger(__name__)


@with_settings
def serve(
    model: Annotated[
        str | None, typer.Argument(help="A hub id or a folder.", envvar="TAILRACE_MODEL")
    ] = None,
    model_id: Annotated[
        str | None,
        typer.Option(help="Another way to give MODEL, as is --model.", envvar="TAILRACE_MODEL_ID"),
    ] = None,
    *,
    server: ServerSettings,
    engine: EngineSettings,
) -> None:
    """Serve a model over HTTP. Each flag is also a variable: --port is TAILRACE_PORT.

    It also takes vLLM's and TGI's launch lines, and flags from a YAML file with --config FILE.
    """
    import uvloop

    server = dataclasses.replace(server, api_key=server.api_key or keys_from_environment())
    if engine.enable_lora and not engine.enable_admin:  # no route could use the room
        if not engine.lora_modules:
            log.info("--enable-lora has no effect without --lora-modules or --enable-admin.")
        engine = dataclasses.replace(engine, enable_lora=False)
    if not (chosen := model_id or model):
        raise StartupError(
            "Name a model, before the flags: tailrace serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    # Until the server has its own handlers. asyncio's would wait for a download to finish.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind(server) as listener:
        uvloop.run(_run(chosen, engine, server, listener))


async def _run(
    model: str, engine: EngineSettings, server: ServerSettings, listener: socket.socket
) -> None:
    from ..chat.model import chat_model
    from ..generation.launch import Launch

    with Launch(model, engine) as launch:
        chat_model(launch.tokenizer, engine)
        from ..api.http import server as http  # FastAPI imports while the weights load
        from ..api.http.tracing import open_tracing

        with open_tracing() as tracer:
            service = await launch.ready()
            _share_port(listener, True)
            await http.serve(service, server, listener, tracer)


def _bind(settings: ServerSettings) -> socket.socket:
    """Take the port before the model loads, so that a clash shows at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    _share_port(listener, True)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise StartupError(
            f"Cannot listen on {settings.host}:{settings.port} "
            f"({getattr(error, 'strerror', error)}); choose another --host or --port."
        ) from None
    _share_port(listener, False)
    return listener


def _share_port(listener: socket.socket, shared: bool) -> None:
    """SO_REUSEADDR lets us bind past old connections. During the load it would admit a rival."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
