"""Loads and unloads LoRA adapters, in vLLM's shapes."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from ..http.body import Schema, documented, read_body
from ..http.lifetime import service_of

router = APIRouter()


class _Unload(Schema):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


@router.post("/v1/load_lora_adapter", openapi_extra=documented(_Load))
async def load_lora_adapter(request: Request) -> PlainTextResponse:
    """Load a folder or a hub id under a name. `load_inplace` replaces the one that has it."""
    body = await read_body(request, _Load)
    await service_of(request).adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter", openapi_extra=documented(_Unload))
async def unload_lora_adapter(request: Request) -> PlainTextResponse:
    """Take an adapter's name away. Its open requests run to their end."""
    body = await read_body(request, _Unload)
    await service_of(request).adapters.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
