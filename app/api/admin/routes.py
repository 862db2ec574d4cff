"""Pauses the engine, and empties its cache."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...engine.control import PauseMode
from ..http.body import Schema, validate
from ..http.lifetime import service_of
from ..http.responses import json_response
from . import adapters

router = APIRouter()
router.include_router(adapters.router)


class _Pause(Schema):
    mode: PauseMode = "wait"


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Forget every cached prefix. Open requests go on, with the same output."""
    control = service_of(request).engine.control
    await control.exclusively(control.forget_prefixes)
    return json_response({"success": True})


@router.post("/pause")
async def pause(request: Request) -> Response:
    """Make new requests wait until /resume. `?mode=` is wait, abort or keep, for the open ones."""
    query, control = (
        validate(dict(request.query_params), _Pause),
        service_of(request).engine.control,
    )
    await control.exclusively(partial(control.pause, query.mode))
    return json_response({"status": "paused"})


@router.post("/resume")
async def resume(request: Request) -> Response:
    """End a pause."""
    control = service_of(request).engine.control
    await control.exclusively(control.resume)
    return json_response({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(request: Request) -> Response:
    """Whether /pause holds."""
    return json_response({"is_paused": service_of(request).engine.control.paused})
