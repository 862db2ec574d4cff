"""Turns the `args` of a Serve config into deployments: a gateway, replicas, and what they share."""

import math
from dataclasses import dataclass
from typing import Any

from ray import serve

from ..config import (
    EngineSettings,
    ServerSettings,
    Settings,
    flag,
    flag_name,
    keys_from_environment,
)
from ..errors import StartupError
from .affinity import Affinity
from .gateway import Gateway
from .metrics import Metrics
from .replica import Replica
from .responses import Responses

# Ray's prefix-tree router cannot be imported without vLLM or SGLang.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_ANY_REPLICA = 1024  # a request passes full replicas until it finds one with room
_MANY_REQUESTS = 2**16


@dataclass(frozen=True, kw_only=True)
class _Routing(Settings):
    routing_prefix: int = flag(512, "Characters of a prompt that choose its replica.", minimum=0)


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds `model`, `routing_prefix`, and flags of `tailrace serve`, spelled as for LLM."""
    if "--api-key" in map(flag_name, args):
        raise StartupError("Ray logs an application's args; give the key as TAILRACE_API_KEY.")
    options = args | {"api_key": keys_from_environment()}
    model = options.pop("model", None)
    if not model or not isinstance(model, str):
        raise StartupError("Name a model: put `model: MODEL` in the application's args.")
    if options.keys() & {"host", "port"}:
        raise StartupError("Ray Serve does the listening; move host and port to http_options.")
    routing, server = _Routing.take_from(options), ServerSettings.take_from(options)
    engine = EngineSettings.from_options(options)
    if engine.enable_admin:
        raise StartupError("A control route would change only one replica; drop enable_admin.")
    replicas = serve.deployment(Replica).options(
        ray_actor_options=_resources(engine),
        max_ongoing_requests=engine.max_num_seqs,
        max_queued_requests=max(engine.max_waiting_requests, 1),
        graceful_shutdown_timeout_s=math.ceil(server.drain_timeout),
        request_router_config={
            "request_router_class": _ROUTER,
            "request_router_kwargs": {"num_fallback_replicas": _ANY_REPLICA},
        },
    )
    gateway = serve.deployment(Gateway).options(
        max_ongoing_requests=_MANY_REQUESTS,
        graceful_shutdown_timeout_s=math.ceil(server.drain_timeout),
    )
    metrics, responses = (
        serve.deployment(shared)
        .options(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=_MANY_REQUESTS)
        .bind()
        for shared in (Metrics, Responses)
    )
    served = replicas.bind(model, engine, server, metrics, responses)
    names = engine.served_model_name or model, *(engine.model_alias or ())
    return gateway.bind(served, metrics, Affinity(routing.routing_prefix, names), server)


def _resources(engine: EngineSettings) -> dict[str, int]:
    """Ranks on Ray have a placement group of their own; local ones use the replica's share."""
    if engine.executor == "ray":
        return {"num_cpus": 1}
    if engine.device == "auto":
        raise StartupError("Ray must know what a replica needs; set device to cuda or cpu in args.")
    ranks = engine.tensor_parallel_size
    return {"num_cpus": 1 + ranks, "num_gpus": ranks if engine.device == "cuda" else 0}
