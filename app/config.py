"""Settings. Each field is a command-line flag, a TAILRACE_* variable and a Python option."""

import dataclasses
import os
import re
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec

from .errors import StartupError

_LARGEST = 2**31 - 1
_MAX_IMAGES = 100
_JSON_FIELDS = "limit_mm_per_prompt", "override_generation_config"
_KEY = re.compile(r"[!-~]+")

# After the first four come other servers' spellings, and formats that a checkpoint is stored in.
Quantization = Literal[
    "int8",
    "nf4",
    "fp4",
    "fp8",
    "bitsandbytes",
    "bitsandbytes-nf4",
    "gptq",
    "awq",
    "compressed-tensors",
    "fbgemm_fp8",
    "modelopt",
]
CacheDtype = Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"]


def flag(
    default: Any, help: str, *aliases: str, minimum: float | None = None, secret: bool = False
) -> Any:
    """One with no `help` is left out of --help."""
    metadata = {"help": help, "aliases": aliases, "minimum": minimum}
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """From Python's keywords, which are the flags' names and aliases."""
        fields, values = cls._fields_by_flag(), {}
        for name, value in options.items():
            if not (field := fields.get(flag_name(name))):
                raise StartupError(f"There is no option {name}; see tailrace generate --help.")
            try:
                plain = os.fspath(value) if isinstance(value, os.PathLike) else value
                if field.name == "lora_modules" and isinstance(value, dict):
                    plain = [f"{own}={path}" for own, path in value.items()]
                elif field.name in _JSON_FIELDS and isinstance(value, dict):
                    plain = msgspec.json.encode(value).decode()
                values[field.name] = msgspec.convert(plain, field.type)
            except msgspec.ValidationError as error:
                raise StartupError(f"{name} cannot be {value!r} ({error}).") from None
        return cls(**values)

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """Removes the options that are this class's own, and leaves the rest."""
        own = [name for name in options if flag_name(name) in cls._fields_by_flag()]
        return cls.from_options({name: options.pop(name) for name in own})

    @classmethod
    def _fields_by_flag(cls) -> dict[str, dataclasses.Field[Any]]:
        return {
            name: field
            for field in dataclasses.fields(cls)
            for name in (flag_name(field.name), *field.metadata["aliases"])
        }

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, name = getattr(self, field.name), flag_name(field.name)
            minimum = field.metadata["minimum"]
            if minimum is not None and value is not None:
                if not value >= minimum:
                    raise StartupError(f"{name} must be at least {minimum}, not {value}.")
                if value > _LARGEST:
                    raise StartupError(f"{name} must be at most {_LARGEST}, not {value}.")
            kind, *rest = typing.get_args(field.type) or [None]
            optional = type(None) in rest
            kind = kind if optional else field.type
            if typing.get_origin(kind) is Literal and not (optional and value is None):
                choices = typing.get_args(kind)
                if value not in choices:
                    raise StartupError(f"{name} must be one of {', '.join(choices)}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    revision: str | None = flag(None, "Branch, tag or commit of a hub model.")
    served_model_name: str | None = flag(None, "The model's name in the API. Default: MODEL.")
    model_alias: list[str] | None = flag(None, "Another name that requests may give the model.")
    generation_config: str = flag(
        "auto",
        "Where sampling's defaults come from: auto (the checkpoint), vllm (nowhere), or a folder.",
    )
    override_generation_config: str | None = flag(
        None, 'A JSON object of defaults that come first, such as {"temperature": 0.6}.'
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = flag(
        "raw_logprobs", "The model's own, or those after penalties, temperature and truncation."
    )
    chat_template: str | None = flag(
        None, "A Jinja file, or the template itself. Default: the checkpoint's."
    )
    runner: Literal["auto", "generate", "pooling"] = flag(
        "auto", "Whether the model writes text, or embeds and scores it. auto asks its files."
    )
    trust_remote_code: bool = flag(False, "Let a checkpoint run the Python code that it ships.")
    device: Literal["auto", "cpu", "cuda"] = flag("auto", "auto takes a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", "auto is float32 on a CPU, and the checkpoint's 16-bit type on a GPU."
    )
    kv_cache_dtype: CacheDtype = flag(
        "auto", "auto is --dtype. fp8 holds twice the tokens of 16 bits, and costs some accuracy."
    )
    quantize: Quantization | None = flag(
        None, "Quantize while loading. A quantized checkpoint needs no flag.", "--quantization"
    )
    tensor_parallel_size: int = flag(
        1, "Ranks that the model is split across.", "--num-shard", minimum=1
    )
    executor: Literal["local", "ray"] = flag(
        "local",
        "Where the ranks run: on this host, or on a Ray cluster, which needs tailrace[ray].",
        "--distributed-executor-backend",
    )
    attention: Literal["auto", "flash-attn"] = flag(
        "auto", "auto is Tailrace's own kernels; flash-attn needs tailrace[flash]."
    )
    speculate: str | None = flag(
        None,
        "Draft tokens ahead: ngram, mtp, an EAGLE-3 head, or a small model with that tokenizer.",
    )
    lora_modules: list[str] | None = flag(
        None, "A LoRA adapter, as NAME=PATH or a hub id. A request picks it by NAME."
    )
    enable_lora: bool = flag(False, "Keep room for adapters that are loaded later.")
    max_lora_rank: int | None = flag(
        None,
        "An adapter's highest rank. Default for that room: 16 on a GPU, 64 on a CPU.",
        minimum=1,
    )
    max_loras: int = flag(16, "Adapters that one step can mix, and the device holds.", minimum=1)
    limit_mm_per_prompt: str | None = flag(
        None, 'The most images in a request, as {"image": 4}. Default: 100.'
    )
    language_model_only: bool = flag(False, "Load no vision tower, and refuse images.")
    allowed_media_domains: list[str] | None = flag(
        None, "A host that images may be fetched from, or *.example.com. Default: none."
    )
    max_model_len: int | None = flag(
        None,
        "Longest prompt plus output. Default: what the model and the cache allow, up to 1,048,576.",
        minimum=2,
    )
    max_num_seqs: int = flag(256, "Sequences that run at once.", minimum=1)
    max_num_batched_tokens: int | None = flag(
        None, "Tokens in one step. Default: 8192 on a GPU, 512 on a CPU.", minimum=1
    )
    max_waiting_requests: int = flag(
        4096, "Sequences that may wait; further requests get a 429.", minimum=0
    )
    gpu_memory_utilization: float = flag(0.9, "Share of each GPU's memory to use.")
    kv_cache_tokens: int | None = flag(
        None, "Size of the cache in tokens. Default: from free memory.", minimum=1
    )
    enable_prefix_caching: bool = flag(True, "Reuse the cache of prompts that start alike.")
    enable_admin: bool = flag(False, "Serve the routes that change weights and adapters, or sleep.")
    enforce_eager: bool = flag(False, "Capture no CUDA graphs: a quicker start, and slower steps.")
    step_timeout: float | None = flag(
        None,
        "Seconds after which a step counts as hung. Default: 60 on a GPU, 600 on a CPU.",
        minimum=0.001,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError("--gpu-memory-utilization must be above 0 and at most 1.")
        _ = self.adapter_paths, self.max_images
        for domain in self.media_domains:
            if not re.fullmatch(r"(\*\.)?[\w.-]+|[0-9a-f]*(:[0-9a-f]*){2,}", domain):
                raise StartupError(
                    "--allowed-media-domains takes names such as example.com or *.example.com, "
                    f"with no scheme or port, not {domain}."
                )

    @property
    def media_domains(self) -> list[str]:
        return _split_list(self.allowed_media_domains)

    @property
    def max_images(self) -> int:
        """In one request. At 0, no vision tower is loaded."""
        limits = media_limits(self.limit_mm_per_prompt or "{}")
        if limits.get("video") or limits.get("audio"):
            raise StartupError("Tailrace lacks what --limit-mm-per-prompt needs: audio and video.")
        return 0 if self.language_model_only else limits.get("image", _MAX_IMAGES)

    @property
    def changes_adapters(self) -> bool:
        """Whether adapters may come and go while the model runs."""
        return self.enable_lora or (self.enable_admin and bool(self.lora_modules))

    @property
    def adapter_paths(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for name, path in map(_named_path, self.lora_modules or ()):
            if name in paths:
                raise StartupError(f"--lora-modules gives the name {name} twice.")
            paths[name] = path
        return paths


_Count = Annotated[int, msgspec.Meta(ge=0)]


class _MediaLimit(msgspec.Struct):
    count: _Count  # vLLM's other keys only size its profiling


def media_limits(given: str) -> dict[str, int]:
    """From vLLM's JSON object, or its older form, image=4,video=0."""
    if "{" not in given:
        given = "{" + re.sub(r"(\w+)=", r'"\1":', given) + "}"
    kind = dict[Literal["image", "video", "audio"], _Count | _MediaLimit]
    try:
        parsed = msgspec.json.decode(given, type=kind)
    except msgspec.DecodeError as error:
        raise StartupError(
            f'--limit-mm-per-prompt takes an object such as {{"image": 4}} ({error}).'
        ) from None
    return {kind: n if isinstance(n, int) else n.count for kind, n in parsed.items()}


class _LoraModule(msgspec.Struct):
    name: str
    path: str


def _named_path(module: str) -> tuple[str, str]:
    """NAME=PATH, vLLM's JSON object, or a path that is its own name."""
    name, equals, path = module.partition("=")
    if module.lstrip().startswith("{"):
        try:
            name, path = msgspec.structs.astuple(msgspec.json.decode(module, type=_LoraModule))
        except msgspec.DecodeError as error:
            raise StartupError(f"--lora-modules cannot be {module} ({error}).") from None
    elif not equals:
        path = name
    if not (name and path):
        raise StartupError(f"--lora-modules takes NAME=PATH, not {module!r}.")
    return name, path


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    host: str = flag("127.0.0.1", "Address to listen on.")
    port: int = flag(8000, "Port to listen on.", minimum=0)
    api_key: list[str] | None = flag(
        None, "A key that clients may send. Two keys never share a cached prefix.", secret=True
    )
    allowed_hosts: list[str] | None = flag(
        None, "A name by which clients reach the server, beside localhost and IP addresses, or *."
    )
    cors_origin: list[str] | None = flag(
        None, "An origin whose pages may call the API, or *. May be repeated.", "--allowed-origins"
    )
    drain_timeout: float = flag(30.0, "Seconds that SIGTERM leaves open requests.", minimum=0)
    log_format: Literal["text", "json"] = flag("text", "json makes each log line an object.")
    log_requests: bool = flag(True, "Log a line for each request.")
    seed: int | None = flag(None, "Seeds the requests that bring no seed, in order of arrival.")

    # TGI's and vLLM's limits on a request.
    max_concurrent_requests: int | None = flag(None, "", minimum=1)
    max_input_tokens: int | None = flag(None, "", minimum=1)
    max_client_batch_size: int | None = flag(None, "", minimum=1)
    max_best_of: int | None = flag(None, "", minimum=1)
    max_stop_sequences: int | None = flag(None, "", minimum=0)
    max_logprobs: int | None = flag(None, "", minimum=0)
    payload_limit: int | None = flag(None, "", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host:  # an unset shell variable would open the server on every interface
            raise StartupError("--host is empty; give an address, or 0.0.0.0 for all of them.")
        if not all(map(_KEY.fullmatch, self.api_key or ())):
            raise StartupError("--api-key must be printable ASCII with no spaces, and not empty.")
        for host in self.hosts:
            if not re.fullmatch(r"\*|(\*\.)?[\w.-]+", host):
                raise StartupError(
                    "--allowed-hosts takes names such as example.com or *.example.com, "
                    f"with no scheme or port, not {host}."
                )
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", origin):
                raise StartupError(
                    f"--cors-origin must be * or such as https://example.com, not {origin}."
                )

    @property
    def origins(self) -> list[str]:
        return _split_list(self.cors_origin)

    @property
    def hosts(self) -> list[str]:
        return _split_list(self.allowed_hosts)


def _split_list(values: list[str] | None) -> list[str]:
    """A value may hold several, between commas or, as for vLLM, in a JSON list."""
    words = re.split(r"""[\s,"']+""", " ".join(values or ()).lower())
    return [word.rstrip("/") for word in words if word.strip("[]")]


def keys_from_environment() -> list[str] | None:
    """One key, or a JSON list of them. Splitting at spaces would make a passphrase weak."""
    for name in ("TAILRACE_API_KEY", "VLLM_API_KEY"):
        if value := os.environ.get(name):
            try:
                keys = msgspec.json.decode(value, type=list[str]) if value[0] == "[" else [value]
            except msgspec.DecodeError:
                keys = []
            if not keys or not all(map(_KEY.fullmatch, keys)):
                raise StartupError(
                    f"{name} must be a key in printable ASCII with no spaces, "
                    "or a JSON list of such keys."
                )
            return keys
    return None
