"""What vLLM's and TGI's flags mean here.

A rule turns a flag's value into our own flags and variables. If it gives none, the flag is logged
as having no effect. If the flag needs something that Tailrace lacks, the rule raises `Missing`.
"""

import json
import os
import re
import typing
from collections.abc import Callable
from typing import Any

from ..config import CacheDtype, Quantization, flag_name, media_limits
from ..errors import StartupError
from ..protocol import MAX_TOP_LOGPROBS, NGRAM

Rule = Callable[[Any], dict[str, Any]]


class Missing(Exception):
    """Its message is the feature."""


def _no_effect(_: Any) -> dict[str, Any]:
    return {}


def _needs(feature: str, unless: str = "") -> Rule:
    """`unless` lists the values that ask for what is already so."""

    def rule(value: Any) -> dict[str, Any]:
        if value in (False, {}, "{}") or str(value).lower() in unless.split():
            return {}
        raise Missing(feature)

    return rule


def _sets(name: str, setting: Any = True) -> Rule:
    return lambda on: {name: setting} if on else {}


def _respelled(name: str, **ours: str) -> Rule:
    return lambda value: {name: ours.get(value, value)}


def _token_count(name: str) -> Rule:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""

    def rule(value: str | int) -> dict[str, Any]:
        if value in ("auto", "-1", -1):  # what happens without the flag
            return {}
        if match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM])", str(value)):
            unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
            return {name: round(float(match[1]) * unit)}
        return {name: value}

    return rule


def _limit(name: str, most: int, what: str) -> Rule:
    def rule(value: str) -> dict[str, Any]:
        if not 0 <= int(value) <= most:
            raise Missing(f"more than {most:,} {what}")
        return {name: value}

    return rule


def _quantize(value: str) -> dict[str, Any]:
    method = {"bitsandbytes-fp4": "fp4"}.get(value, value.removesuffix("_marlin"))
    if method.lower() == "none":
        return {}
    if method not in typing.get_args(Quantization):
        raise Missing(f"methods other than {', '.join(typing.get_args(Quantization))}")
    return {"--quantize": method}


def _cache_dtype(value: str) -> dict[str, Any]:
    kind = {"fp8_e4m3fn": "fp8"}.get(value, value)
    if kind not in typing.get_args(CacheDtype):
        raise Missing("a cache in that type; give fp8")
    return {"--kv-cache-dtype": kind}


def _logprobs_mode(value: str) -> dict[str, Any]:
    if value.endswith("_logits"):
        raise Missing("logits in the place of logprobs")
    return {"--logprobs-mode": value}


def _task(value: str) -> dict[str, Any]:
    if value in ("embed", "embedding", "score"):
        return {"--runner": "pooling"}
    if value not in ("auto", "none", "generate"):
        raise Missing("tasks other than generate, embed and score")
    return {"--runner": value} if value == "generate" else {}


def _speculate(value: str) -> dict[str, Any]:
    """TGI's number of drafts. Here the number follows from how many are accepted."""
    if not value.isdigit():
        return {"--speculate": value}
    return {"--speculate": NGRAM} if int(value) else {}


def _speculative_config(config: dict[str, Any], served: str | None) -> dict[str, Any]:
    """Its other keys only tune the drafts, which never change the output."""
    method, model = config.get("method"), config.get("model")
    if {method, model} & {NGRAM, "[ngram]", "ngram_gpu"}:
        return {"--speculate": NGRAM}
    if re.fullmatch(r"(\w+_)?mtp", method or ""):
        if model and model != served:
            raise Missing("prediction layers from another checkpoint; leave the model out")
        return {"--speculate": "mtp"}
    if method not in (None, "draft_model", "eagle", "eagle3"):  # the worker knows a head's kind
        raise Missing("drafts other than from ngram, mtp, an EAGLE-3 head or a draft model")
    if not model:
        raise ValueError
    if config.keys() & {"revision", "quantization"}:
        raise Missing("a draft model's own revision or quantization")
    return {"--speculate": model}


def _media_limits(value: Any) -> dict[str, Any]:
    limits = media_limits(value if isinstance(value, str) else json.dumps(value))
    if limits.get("video") or limits.get("audio"):
        raise Missing("audio and video")
    return {"--limit-mm-per-prompt": value}


def _lora_adapters(value: str) -> dict[str, Any]:
    """In TGI's list, an entry's revision is no part of its name."""
    entries = [entry.strip() for entry in value.split(",")]
    named = [each if "=" in each else f"{each.partition('@')[0]}={each}" for each in entries]
    return {"--lora-modules": named}


def _otlp(endpoint: str) -> dict[str, Any]:
    """Both servers export by gRPC, unless a variable says otherwise."""
    url = re.sub(r"^(grpc://|(?!\w+://))", "http://", endpoint)
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    return {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url,
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol,
    }


def translate(name: str, value: Any, model: str | None) -> dict[str, Any]:
    """A flag as our own flags and variables, on a line that serves `model`."""
    if name == "--speculative-config":  # the only one whose meaning depends on the model
        return _speculative_config(as_object(value), model)
    return RULES[name](value) if name in RULES else {name: value}


def engine_options(model: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords of vLLM's `LLM`, as those of ours."""
    options: dict[str, Any] = {}
    for keyword, value in keywords.items():
        name = flag_name(_KEYWORDS.get(keyword, keyword))
        if value in (None, "") or (keyword, value) == ("hf_token", True):
            continue
        given = value if isinstance(value, int | dict | list) else str(value).removeprefix("torch.")
        given = [given] if ARITIES.get(name) == "+" and isinstance(given, str) else given
        try:
            ours = translate(name, given if name in ARITIES else value, model)
        except Missing as feature:
            raise StartupError(f"Tailrace lacks what {keyword} needs: {feature}.") from None
        except (ValueError, TypeError, AttributeError):
            raise StartupError(f"The value of {keyword} is not one that it takes.") from None
        for own, setting in ours.items():
            if not own.startswith("-"):
                os.environ[own] = setting
            elif own != "--max-logprobs":  # a server's limit on its clients
                options[own[2:].replace("-", "_")] = setting
    return options


def as_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise ValueError
    return parsed


_KEYWORDS = {
    "quantization": "quantize",
    "distributed_executor_backend": "executor",
    "enable_sleep_mode": "enable_admin",  # in Python it opens no route
}
ALIASES = {
    "--model": "--model-id",
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "--tensor-parallel": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantize",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-sc": "--speculative-config",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "-O": "--optimization-level",
    "-asc": "--api-server-count",
    "-h": "--help",
    "--shutdown-timeout": "--drain-timeout",
    # TGI's
    "-p": "--port",
    "-e": "--env",
    "-g": "--drain-timeout",
    "--graceful-termination-timeout": "--drain-timeout",
    "--hostname": "--host",
    "--cors-allow-origin": "--cors-origin",
    "--cuda-memory-fraction": "--gpu-memory-utilization",
    "--max-total-tokens": "--max-model-len",
    "--max-input-length": "--max-input-tokens",
    "--max-batch-prefill-tokens": "--max-num-batched-tokens",
    "--max-batch-total-tokens": "--kv-cache-tokens",
    "--max-batch-size": "--max-num-seqs",
    "--max-top-n-tokens": "--max-logprobs",
}

# A flag that ends in = takes a value, one that ends in + takes several, and the rest are switches.
_TABLE: dict[str, Rule] = {
    # Honoured.
    "--dtype=": _respelled("--dtype", half="float16", float="float32"),
    "--executor=": lambda value: {} if value in ("mp", "uni") else {"--executor": value},
    "--quantize=": _quantize,
    "--kv-cache-dtype=": _cache_dtype,
    "--logprobs-mode=": _logprobs_mode,
    "--max-model-len=": _token_count("--max-model-len"),
    "--max-num-batched-tokens=": _token_count("--max-num-batched-tokens"),
    "--served-model-name+": lambda names: {
        "--served-model-name": names[0],
        **({"--model-alias": names[1:]} if names[1:] else {}),
    },
    "--limit-mm-per-prompt=": _media_limits,
    "--lora-adapters=": _lora_adapters,
    "--speculate=": _speculate,
    "--disable-log-requests --disable-uvicorn-access-log": _sets("--log-requests", False),
    "--json-output": _sets("--log-format", "json"),
    "--cuda-graphs=": lambda sizes: {"--enforce-eager": True} if sizes == "0" else {},
    "--max-logprobs=": _limit("--max-logprobs", MAX_TOP_LOGPROBS, "alternatives for a token"),
    "--max-best-of=": _limit("--max-best-of", 1024, "choices"),
    "--max-client-batch-size=": _limit("--max-client-batch-size", 1024, "prompts"),
    "--max-stop-sequences=": _limit("--max-stop-sequences", 64, "stop strings"),
    "--payload-limit=": _limit("--payload-limit", 2**24, "bytes in a body"),
    "--hf-token=": _respelled("HF_TOKEN"),
    "--download-dir= --huggingface-hub-cache= --weights-cache-override=": _respelled(
        "HF_HUB_CACHE"
    ),
    "--otlp-traces-endpoint= --otlp-endpoint=": _otlp,
    "--otlp-service-name=": _respelled("OTEL_SERVICE_NAME"),
    # The other server's insides, and what is always so here.
    """
    --enable-auto-tool-choice --tool-call-parser= --tool-parser-plugin= --tool-call-parser-plugin=
    --reasoning-parser= --reasoning-parser-plugin= --guided-decoding-backend=
    --structured-outputs-config= --skip-mm-profiling
    --block-size= --swap-space= --num-gpu-blocks-override= --prefix-caching-hash-algo=
    --disable-hybrid-kv-cache-manager --mamba-cache-mode= --mamba-backend= --mamba-cache-dtype=
    --mamba-ssm-cache-dtype= --async-scheduling --enable-chunked-prefill --num-scheduler-steps=
    --max-num-partial-prefills= --max-long-partial-prefills= --long-prefill-token-threshold=
    --stream-interval= --preemption-mode= --performance-mode= --compilation-config=
    --optimization-level= --max-cudagraph-capture-size= --cudagraph-capture-sizes+
    --cuda-graph-sizes+ --max-seq-len-to-capture= --attention-backend= --attention-config=
    --kernel-config= --moe-backend= --linear-backend= --all2all-backend= --dcp-comm-backend=
    --enable-flashinfer-autotune --disable-cascade-attn --disable-custom-all-reduce --enable-dbo
    --model-impl= --config-format= --safetensors-load-strategy= --model-loader-extra-config=
    --max-parallel-loading-workers= --use-tqdm-on-load --api-server-count=
    --disable-frontend-multiprocessing --mm-encoder-tp-mode= --mm-encoder-attn-backend=
    --mm-processor-cache-gb= --mm-processor-cache-type= --disable-mm-preprocessor-cache
    --disable-chunked-mm-input --enable-log-requests --disable-log-stats --max-log-len=
    --uvicorn-log-level= --disable-fastapi-docs --enable-request-id-headers
    --enable-prompt-tokens-details --enable-server-load-tracking --enable-tokenizer-info-endpoint
    --validation-workers= --waiting-served-ratio= --max-waiting-tokens= --shard-uds-path=
    --master-addr= --master-port= --disable-custom-kernels --enable-prefill-logprobs
    --usage-stats= --env --max-cpu-loras= --fully-sharded-loras
    --lora-extra-vocab-size= --specialize-active-lora --reasoning-config= --additional-config=
    --mamba-ssu-algorithm= --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds=
    """: _no_effect,
    # Missing, except for the values listed. LaunchLine accepts the first on one rank, the second
    # on several, and the next two beside --enable-admin, which no other flag may imply.
    "--enable-expert-parallel": _needs("expert parallelism"),
    "--sharded=": _needs("a split over all GPUs; give --num-shard", "false"),
    "--enable-sleep-mode": _needs("sleep without the admin routes; give --enable-admin"),
    "--weight-transfer-config=": _needs("a trainer's weights but by nccl, with --enable-admin"),
    "--pipeline-parallel-size=": _needs("pipeline parallelism", "1"),
    "--data-parallel-size= --data-parallel-size-local=": _needs("data parallelism", "1"),
    """
    --data-parallel-address= --data-parallel-rpc-port= --data-parallel-rank= --headless
    --data-parallel-start-rank= --data-parallel-backend= --data-parallel-hybrid-lb
    """: _needs("data parallelism"),
    "--decode-context-parallel-size= --prefill-context-parallel-size=": _needs(
        "context parallelism", "1"
    ),
    "--nnodes=": _needs("several hosts without --executor ray", "1"),
    "--node-rank=": _needs("several hosts without --executor ray", "0"),
    "--enable-eplb --eplb-config=": _needs("expert parallelism"),
    "--calculate-kv-scales": _needs("cache scales from the first batch, which would not repeat"),
    "--kv-cache-dtype-skip-layers+": _needs("a cache of two types"),
    "--kv-cache-memory-bytes=": _needs("a cache size in bytes; give --kv-cache-tokens"),
    "--kv-transfer-config= --kv-events-config= --kv-offloading-size=": _needs("cache transfers"),
    "--cpu-offload-gb=": _needs("weights in the host's memory", "0 0.0"),
    "--scheduling-policy=": _needs("priorities", "fcfs"),
    "--lora-dtype=": _needs("adapters in a type of their own", "auto"),
    "--lora-target-modules+": _needs("a part of each adapter"),
    "--default-mm-loras= --enable-tower-connector-lora": _needs("adapters for images and audio"),
    "--allowed-local-media-path=": _needs("images from local files; send data URLs"),
    "--mm-processor-kwargs= --media-io-kwargs=": _needs("preprocessing other than the model's own"),
    "--video-pruning-rate= --omni": _needs("audio and video"),
    "--task= --convert=": _task,
    """
    --hf-overrides= --rope-scaling= --rope-factor= --rope-theta= --disable-sliding-window
    """: _needs("overrides of config.json; edit a copy of it"),
    "--load-format=": _needs(
        "weights in that format",
        "auto hf safetensors pt mistral bitsandbytes fastsafetensors runai_streamer instanttensor",
    ),
    "--tokenizer-mode=": _needs("that tokenizer", "auto hf slow mistral"),
    """
    --tokenizer= --tokenizer-revision= --tokenizer-config-path= --skip-tokenizer-init
    """: _needs("a tokenizer other than the model's"),
    "--chat-template-content-format=": _needs("content as a list of parts", "auto string"),
    "--default-chat-template-kwargs=": _needs("defaults for chat_template_kwargs"),
    "--response-role=": _needs("other roles for the reply", "assistant"),
    "--logits-processors+ --middleware=": _needs("plug-ins"),
    "--tool-server=": _needs("hosted tools"),
    "--watermark-gamma= --watermark-delta=": _needs("watermarks"),
    "--disable-grammar-support": _needs("a switch for structured output"),
    "--ssl-keyfile= --ssl-certfile= --ssl-ca-certs=": _needs("TLS; put a proxy in front"),
    "--uds= --root-path= --prometheus-port=": _needs("other addresses than --host and --port"),
    "--ngrok --ngrok-authtoken= --ngrok-edge=": _needs("tunnels"),
}

_ROWS = [(name, rule) for names, rule in _TABLE.items() for name in names.split()]
RULES = {name.rstrip("=+"): rule for name, rule in _ROWS}
ARITIES = {name.rstrip("=+"): name[-1] if name[-1] in "=+" else "" for name, _ in _ROWS}
ARITIES["--speculative-config"] = "="
