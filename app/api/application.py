"""Assembles the routes into an ASGI application."""

import gc
from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config import ServerSettings
from ..generation.service import Service
from ..generation.wakeups import Turns
from . import metrics, playground, status, tokens
from .admin import routes as admin
from .anthropic import routes as anthropic
from .anthropic.dialect import ANTHROPIC
from .http.access import Access, RequireAccess
from .http.body import hoist_definitions
from .http.dialect import Dialect, set_dialect
from .http.errors import install_error_handlers
from .http.lifetime import CancelOnDisconnect
from .http.request_log import PROBES, LogRequests
from .http.shortcut import Shortcut
from .openai import routes as openai
from .openai.dialect import OPENAI
from .openai.responses import routes as responses
from .openai.responses.dialect import RESPONSES
from .openai.responses.store import MemoryStore, Store
from .retrieval import routes as retrieval
from .tgi import routes as tgi
from .tgi.dialect import TGI

if TYPE_CHECKING:
    from .http.spans import Tracer

APIS = (
    (openai.router, OPENAI),
    (responses.router, RESPONSES),
    (anthropic.router, ANTHROPIC),
    (tgi.router, TGI),
    (retrieval.router, retrieval.RETRIEVAL),
)

_ROUTES = [
    (route, dialect)
    for router, dialect in APIS
    for route in router.routes
    if isinstance(route, APIRoute)
]
_DIALECTS = {route.path: dialect for route, dialect in _ROUTES}


def dialect_for(path: str) -> Dialect:
    return _DIALECTS.get(path, OPENAI)


def create_app(
    service: Service,
    settings: ServerSettings,
    tracer: "Tracer | None",
    loopback: bool,
    store: Store | None = None,
) -> ASGIApp:
    # FastAPI's documentation pages load scripts from elsewhere, so only the document is served.
    # Its own telemetry would read the environment on every request, to find that it is not set up.
    app = FastAPI(
        title="Tailrace",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service, app.state.settings = service, settings
    service.seeds.seed(settings.seed)  # None takes the system's entropy
    app.state.responses = store or MemoryStore()
    for router, _ in APIS:
        app.include_router(router)
    for module in (tokens, status, metrics, playground):
        app.include_router(module.router)
    if service.settings.enable_admin:
        app.include_router(admin.router)
    install_error_handlers(app)
    app.add_middleware(Shortcut, routes=[route for route, _ in _ROUTES])
    app.add_middleware(CancelOnDisconnect)
    app.add_middleware(RequireAccess, access=Access(settings, loopback))
    hoist_definitions(app.openapi())
    # Outside FastAPI's own stack, so that even its answer to a fault carries the headers.
    traced = tracer.instrument(app, service.name) if tracer else app
    paced = _in_turns(allow_origins(traced, settings.origins), service.wakeups.arrivals)
    return LogRequests(paced, settings.log_requests)


def _in_turns(app: ASGIApp, arrivals: Turns) -> ASGIApp:
    """The engine steps on through a burst of requests, and starts on its first ones at once."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        set_dialect(scope, dialect_for(scope["path"]))
        if scope["path"] not in PROBES:
            await arrivals.wait()
        await app(scope, receive, send)

    return answer


def calm_garbage_collector() -> None:
    """Call it once start-up is over."""
    gc.freeze()  # a full collection over start-up's objects would stall every stream
    gc.set_threshold(20_000)  # a step of many streams makes more objects than the default


def allow_origins(app: ASGIApp, origins: list[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("DELETE", "GET", "POST"),
        allow_headers=("*",),
        expose_headers=("Retry-After", "X-Request-Id"),
    )
