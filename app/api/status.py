"""What is served, and whether it is well."""

from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from ..errors import EngineError
from ..generation.service import Service
from .http.body import Json
from .http.lifetime import service_of
from .http.responses import json_response

router = APIRouter()

_VERSION = version("tailrace")


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The one model that this server has, under each of its names, and its adapters."""
    service = service_of(request)
    return json_response(
        {"object": "list", "data": [_card(service, name) for name in service.names]}
    )


@router.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> Response:
    """The model, by name."""
    service = service_of(request)
    service.check_model(model)
    return json_response(_card(service, model))


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(request: Request) -> Response:
    """200 while requests can be served, or wait only for a trainer's call; else 503."""
    engine = service_of(request).engine
    if engine.failure or (engine.recovering and not engine.control.no_workers):
        raise EngineError(engine.failure or "The workers are restarting.")
    return json_response({"status": "ok"})


@router.get("/live")
async def live() -> Response:
    """200 for as long as the front process answers."""
    return json_response({"status": "ok"})


@router.get("/load")
async def load(request: Request) -> Response:
    """How many requests for generation are open."""
    return json_response({"server_load": service_of(request).engine.stats.open_requests})


@router.get("/version")
async def server_version() -> Response:
    """Tailrace's version."""
    return json_response({"version": _VERSION})


def _card(service: Service, name: str) -> Json:
    served = service.served
    adapter = service.adapters.folders.get(service.name_of(name))
    parent = served.base if service.name in served.adapters else service.name
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "tailrace",
        "root": str(adapter) if adapter else served.base,
        "parent": parent if adapter else None,
        "max_model_len": service.info.max_model_len,
    }
