"""What the model code needs to know. A family file fills this in from config.json."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ..errors import StartupError
from ..loading.experts import ExpertLayout
from ..loading.model_config import ModelConfig
from ..ops.base import Activation
from ..ops.experts import ExpertActivation, Routing
from ..ops.recurrent import DeltaHeads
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


class LayerTypes(NamedTuple):
    kinds: list[str]
    windows: list[int]


def read_layer_types(config: ModelConfig, period: int) -> LayerTypes:
    """Without `layer_types`, all layers slide but the last of each period."""
    layers = config.size("num_hidden_layers")
    usual = ["sliding_attention" if (at + 1) % period else "full_attention" for at in range(layers)]
    kinds = config.values.get("layer_types") or usual
    windows = read_windows(config.with_values({"layer_types": kinds}), layers)
    return LayerTypes(list(kinds), list(windows))


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    qkv: tuple[str, ...]  # one module for all three, one for Q and one for KV, or one each
    qk_norms: tuple[str, str] | None = None
    norms_span_heads: bool = False  # they take all heads together, rather than each by itself
    value_norm: bool = False  # values are normalized too, without weights
    out: str

    heads: int
    kv_heads: int
    head_dim: int
    inputs: int = 0  # if it reads another width than the model's
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    window: int = 0  # keys in view; 0 for all
    rope: Rope | None = None
    alibi: Literal["alibi", "falcon"] | None = None
    sinks: str | None = None  # the tensor with a score for each head that takes weight away
    soft_cap: float = 0.0  # of the scores
    gated: bool = False  # a query head is [query | gate], and its output takes sigmoid(gate)
    shares: int | None = None  # it has only queries, and reads the cache of this earlier layer
    # Queries' and keys' dims are loaded in this order, where RoPE pairs others than usual.
    dim_order: tuple[range, ...] = ()

    qkv_bias: bool = False
    out_bias: bool = False
    # A fused QKV is [all Q | all K | all V], or if interleaved [Q group, K, V] for each KV head.
    qkv_interleaved: bool = False
    transposed: bool = False  # GPT-2's Conv1D

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise StartupError(
                f"config.json has {self.heads} attention heads, "
                f"which is no multiple of its {self.kv_heads} key/value heads."
            )


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    module: str = "self_attn"
    heads: int
    query_rank: int  # 0 if queries come from one matmul
    latent: int  # the width that keys and values are compressed to
    plain_dim: int  # a head's query and key are [plain | rotary]
    rotary_dim: int
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool  # RoPE turns neighbouring dims together
    bias: bool


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    module: str = "linear_attn"
    heads: DeltaHeads  # of all ranks
    interleaved: bool  # the input projections are fused, and ordered by key head
    rope = None


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    up: tuple[str, ...]  # the gate and the up projection, or the latter alone
    down: str
    size: int
    activation: Activation
    fused: bool = False  # `up` is one module, [gate | up]
    bias: bool = False
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    routing: Routing
    experts: ExpertLayout
    activation: ExpertActivation
    router: str = "mlp.gate"
    router_bias: str | None = None  # this and the next name tensors
    choice_bias: str | None = None
    shared: MlpSpec | None = None  # an expert that every token goes through
    shared_gate: str | None = None  # a module with one output, whose sigmoid weighs that expert


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Its strings, and those of its parts, are module names within the layer."""

    mixer: AttentionSpec | LatentAttentionSpec | DeltaSpec  # where tokens see each other
    feed_forward: MlpSpec | MoeSpec
    mixer_norm: str | None = "input_layernorm"  # None: neither part's input is normalized
    feed_forward_norm: str | None = "post_attention_layernorm"  # None: it reads the mixer's
    parallel: bool = False  # both parts read the same input
    output_norms: tuple[str, str] | None = None  # of what each part adds to the residual
    side_experts: MoeSpec | None = None  # Gemma 4's, beside the feed-forward
    output_scale: str | None = None  # the tensor with a factor for the layer's whole output


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingSpec:
    """Gemma 4's further embedding of a token for each layer."""

    vocab_size: int
    width: int
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class PredictionSpec:
    """A layer for multi-token prediction. Its strings are whole module names."""

    layer: LayerSpec
    path: str  # of that layer
    embedding_norm: str
    state_norm: str
    merge: str  # from [embedding | hidden state] to the layer's input
    final_norm: str


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Module names outside the layers, without `.weight`."""

    prefix: str  # may be absent from the checkpoint
    embedding: str
    embedding_norm: str | None = None
    position_embedding: str | None = None
    layer: str  # {} stands for the index
    final_norm: str
    head: str = "lm_head"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    names: TensorNames
    layers: Sequence[LayerSpec]
    vocab_size: int
    max_positions: int
    hidden_size: int
    norm: Literal["rms", "offset_rms", "layer"]  # offset_rms multiplies by 1 + weight
    norm_eps: float
    tied_head: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # the residual stream is kept divided by this
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    layer_embedding: LayerEmbeddingSpec | None = None
    prediction: PredictionSpec | None = None  # what the family's checkpoints may carry
    overflows_float16: bool = False

    @property
    def prefix(self) -> str:
        return self.names.prefix

    @property
    def extrapolates(self) -> bool:
        """Whether the model can be asked to go beyond `max_positions`."""
        mixers = (layer.mixer for layer in self.layers)
        return all(isinstance(mixer, AttentionSpec) and mixer.alibi for mixer in mixers)

    def with_windows(self, windows: Sequence[int]) -> "ModelSpec":
        layers = [
            replace(layer, mixer=replace(layer.mixer, window=window))
            if isinstance(layer.mixer, AttentionSpec)
            else layer
            for layer, window in zip(self.layers, windows, strict=True)
        ]
        return replace(self, layers=layers)

    def with_mixers(self, mixers: Sequence[AttentionSpec]) -> "ModelSpec":
        pairs = zip(self.layers, mixers, strict=True)
        reach = max(mixer.rope.reach if mixer.rope else 0 for mixer in mixers)
        layers = [replace(layer, mixer=mixer) for layer, mixer in pairs]
        return replace(self, layers=layers, max_positions=max(self.max_positions, reach))

    def with_layer_fields(self, **fields: Any) -> "ModelSpec":
        return replace(self, layers=[replace(layer, **fields) for layer in self.layers])

    def with_dense_layers(self, indices: Sequence[int], mlp: MlpSpec) -> "ModelSpec":
        layers = [
            replace(layer, feed_forward=mlp) if index in indices else layer
            for index, layer in enumerate(self.layers)
        ]
        return replace(self, layers=layers)


@dataclass(frozen=True, kw_only=True)
class T5Spec:
    vocab_size: int
    max_positions: int
    hidden_size: int
    mlp: MlpSpec
    encoder_layers: int
    decoder_layers: int
    heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool
    scales_output: bool
    distance_buckets: int
    max_distance: int
    decoder_start: int

    prefix = ""
    extrapolates = True
    overflows_float16 = True
