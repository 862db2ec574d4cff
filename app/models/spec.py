"""What the model code needs to know. A family file fills this in from config.json."""

from dataclasses import dataclass
from typing import Literal

from ..errors import StartupError
from ..loading.model_config import ModelConfig
from ..ops.base import Activation
from .positions import Rope

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def read_activation(config: ModelConfig, key: str, default: str) -> Activation:
    name = config.text(key, default=default)
    return _ACTIVATIONS.get(name) or config.refuse(key, name)


def read_windows(config: ModelConfig, layers: int, first: int = 0) -> tuple[int, ...]:
    """Without `layer_types`, the layers from `first` on slide."""
    window = config.size("sliding_window") if config.has("sliding_window") else 0
    windows = {"full_attention": 0, "sliding_attention": window}
    types = config.values.get("layer_types")
    if not types:
        return tuple(window if index >= first else 0 for index in range(layers))
    if len(types) != layers or not set(types) <= windows.keys():
        config.refuse("layer_types", types)
    return tuple(windows[kind] for kind in types)


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Module names, without `.weight`. Those from `attention_norm` on are relative to `layer`."""

    prefix: str  # may be absent from the checkpoint
    embedding: str
    embedding_norm: str | None = None
    position_embedding: str | None = None
    final_norm: str
    head: str = "lm_head"
    layer: str  # {} stands for the index

    attention_norm: str
    qkv: tuple[str, ...]  # one module for all three, one for Q and one for KV, or one each
    qk_norms: tuple[str, str] | None = None
    attention_out: str
    mlp_norm: str | None  # None: the MLP reads the attention's norm
    mlp_in: tuple[str, ...]  # the gate and the up projection, or the latter alone
    mlp_out: str


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    names: TensorNames
    vocab_size: int
    max_positions: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    norm: Literal["rms", "layer"]
    norm_eps: float
    activation: Activation
    tied_head: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    parallel_residual: bool = False  # attention and the MLP read the same input

    rope: Rope | None = None
    alibi: Literal["alibi", "falcon"] | None = None
    windows: tuple[int, ...] = ()  # keys in view for each layer; 0, or no entry, for all
    attention_scales: tuple[float, ...] = ()  # for each layer; no entry for 1 / sqrt(head_dim)

    # A fused QKV is [all Q | all K | all V], or if interleaved [Q group, K, V] for each KV head.
    qkv_interleaved: bool = False
    transposed: bool = False  # GPT-2's Conv1D

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise StartupError(
                f"config.json has {self.heads} attention heads, "
                f"which is no multiple of its {self.kv_heads} key/value heads."
            )

    @property
    def prefix(self) -> str:
        return self.names.prefix

    @property
    def extrapolates(self) -> bool:
        """Whether the model can be asked to go beyond `max_positions`."""
        return self.alibi is not None


@dataclass(frozen=True, kw_only=True)
class T5Spec:
    vocab_size: int
    max_positions: int
    width: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    heads: int
    head_dim: int
    norm_eps: float
    activation: Activation
    gated: bool
    tied_head: bool
    scales_output: bool
    distance_buckets: int
    max_distance: int
    decoder_start: int

    prefix = ""
    extrapolates = True
