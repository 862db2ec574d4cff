"""The routes that change weights, pause and sleep, under vLLM's and SGLang's names."""

from fastapi import APIRouter, Request, Response

from ..http.body import Json, documented, parse, validate
from ..http.lifetime import service_of, settings_of
from ..http.responses import json_response
from ..http.upload import receive_body
from . import adapters, operations

router = APIRouter()
router.include_router(adapters.router)

_ANY_RANK = 2**16  # the default limit is the workers' to apply, when an adapter loads
_OPERATIONS: dict[str, tuple[type[operations.Operation], Json]] = {  # each with its reply
    "/update_weights_from_disk": (operations.UpdateFromDisk, {"message": "Weights updated"}),
    "/init_weight_transfer_engine": (operations.InitTransfer, {"message": "Group joined"}),
    "/start_weight_update": (operations.StartUpdate, {"message": "Update started"}),
    "/update_weights": (operations.UpdateWeights, {"message": "Tensors received"}),
    "/finish_weight_update": (operations.FinishUpdate, {"message": "Weights updated"}),
    "/pause": (operations.Pause, {"status": "paused"}),
    "/resume": (operations.Resume, {"status": "resumed"}),
    "/sleep": (operations.Sleep, {"status": "sleeping"}),
    "/wake_up": (operations.WakeUp, {}),
    "/reset_prefix_cache": (operations.ResetPrefixCache, {}),
}


def _add_route(path: str, operation: type[operations.Operation], reply: Json) -> None:
    async def answer(request: Request) -> Response:
        """vLLM takes some fields from the query and others from the body. Either will do here."""
        query, limit = request.query_params, settings_of(request).payload_limit
        body = await receive_body(request, lambda data: parse(data or b"{}"), limit)
        fields = {**query, "tags": query.getlist("tags"), **body}
        await validate(fields, operation).run(service_of(request))
        return json_response({"success": True, **reply})

    router.post(
        path, name=path[1:], description=operation.__doc__, openapi_extra=documented(operation)
    )(answer)


for _path, _route in _OPERATIONS.items():
    _add_route(_path, *_route)


@router.get("/is_paused")
async def is_paused(request: Request) -> Response:
    """Whether /pause holds."""
    return json_response({"is_paused": service_of(request).engine.control.paused})


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    """True until both the weights and the cache have been woken."""
    return json_response({"is_sleeping": bool(service_of(request).engine.control.asleep)})


@router.get("/get_world_size")
async def get_world_size(request: Request) -> Response:
    """How many ranks join a trainer's group."""
    return json_response({"world_size": service_of(request).settings.tensor_parallel_size})


@router.get("/server_info")
async def server_info(request: Request) -> Response:
    """The settings that TRL asks for, where vLLM has them."""
    service = service_of(request)
    settings = service.settings
    lora = {"max_lora_rank": settings.max_lora_rank or _ANY_RANK, "max_loras": settings.max_loras}
    config = {
        "model_config": {
            "dtype": f"torch.{service.info.dtype}",
            "max_model_len": service.info.max_model_len,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": False,
        },
        "parallel_config": {
            "tensor_parallel_size": settings.tensor_parallel_size,
            "data_parallel_size": 1,
        },
        "lora_config": lora if settings.changes_adapters else None,
        "weight_transfer_config": {"backend": operations.default_backend(service)},
    }
    return json_response({"vllm_config": config})
