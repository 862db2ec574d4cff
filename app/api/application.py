"""Assembles the routes into an ASGI application."""

from fastapi import FastAPI

from ..generation.service import Service
from . import completions, metrics, status, tokens
from .body import hoist_definitions
from .errors import install_error_handlers
from .lifetime import CancelOnDisconnect


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load scripts from elsewhere, so only the document is served.
    app = FastAPI(title="Tailrace", docs_url=None, redoc_url=None)
    app.state.service = service
    for module in (completions, tokens, status, metrics):
        app.include_router(module.router)
    install_error_handlers(app)
    app.add_middleware(CancelOnDisconnect)
    hoist_definitions(app.openapi())
    return app
