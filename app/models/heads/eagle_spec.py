"""Reads an EAGLE-3 head's config.json, and checks that the head fits the model.

SafeAILab, SpecForge and Model Optimizer write a Llama's config with some more keys. `speculators`
nests the Llama's under `transformer_layer_config`.
"""

from dataclasses import dataclass, replace

from ...errors import StartupError
from ...loading.model_config import ModelConfig
from ..families import llama
from ..spec import ModelSpec, read_windows

_TAPS = "eagle_aux_hidden_state_layer_ids"
_FIXED = {  # Model Optimizer's switches, as EAGLE-3 has them
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


@dataclass(frozen=True, kw_only=True)
class EagleSpec:
    model: ModelSpec  # of one layer
    path: str  # of that layer
    draft_vocab_size: int
    taps: tuple[int, ...]  # with none, it reads the model's last hidden state
    tap_width: int
    state_scale: float  # undoes a factor that Tailrace folds into the model's states
    norms_each_tap: bool
    norms_all_taps: bool
    norms_residual: bool  # the residual starts from the normalized state
    norms_output: bool  # the next draft reads the state after the final norm


def read_eagle_spec(config: ModelConfig, target: ModelSpec) -> EagleSpec:
    if (kind := config.text(key := "speculators_model_type", default="eagle3")) != "eagle3":
        config.refuse(key, kind, "give --speculate an EAGLE-3 head")
    if not config.has_module("hidden_norm"):
        raise StartupError("it has no hidden_norm, so it is no EAGLE-3 head; give --speculate one.")
    options, is_nested = config.section("eagle_config"), config.has("transformer_layer_config")
    for key, wanted in _FIXED.items():
        if options.flag(key, default=wanted) != wanted:
            options.refuse(key, not wanted)
    model = _layer(config.section("transformer_layer_config") if is_nested else config)

    has_taps, tap_width = options.flag("use_aux_hidden_state", default=True), model.hidden_size
    if has_taps:
        tap_width = config.size("target_hidden_size", default=tap_width)
    for key, theirs, ours in [
        ("hidden_size", tap_width, target.hidden_size),
        ("vocab_size", model.vocab_size, target.vocab_size),
    ]:
        if theirs != ours:
            raise StartupError(
                f"it was trained for a model with a {key} of {theirs}, and this one has {ours}."
            )
    draft_vocab_size = config.size("draft_vocab_size", default=model.vocab_size)
    if draft_vocab_size > model.vocab_size:
        config.refuse("draft_vocab_size", draft_vocab_size, "it cannot exceed vocab_size")
    has_midlayer = any("midlayer." in name for name in config.tensor_names)
    return EagleSpec(
        model=model,
        path="midlayer." if has_midlayer else "layers.0.",
        draft_vocab_size=draft_vocab_size,
        taps=_taps(config, len(target.layers)) if has_taps else (),
        tap_width=tap_width,
        state_scale=target.residual_scale if has_taps else 1 / target.logit_scale,
        norms_each_tap=config.flag("fc_norm"),
        norms_all_taps=options.flag("norm_before_fc", default=config.flag("norm_before_fc")),
        norms_residual=config.flag("norm_before_residual", default=is_nested),
        norms_output=config.flag("norm_output"),
    )


def _layer(config: ModelConfig) -> ModelSpec:
    """Configs are often copied from the large model, so the tensors say which parts there are."""
    if any("layers.1." in name for name in config.tensor_names):
        raise StartupError("it has several layers; give --speculate a head with one.")
    config = config.with_values({"num_hidden_layers": 1})

    def has_bias(module: str) -> bool:
        return any(name.endswith(f"{module}.bias") for name in config.tensor_names)

    attention = replace(
        llama.attention(config, partial_rope=True),
        inputs=2 * config.size("hidden_size"),
        qk_norms=llama.QK_NORMS if config.has_module("q_norm") else None,
        qkv_bias=has_bias("q_proj"),
        out_bias=has_bias("o_proj"),
    )
    if len(config.values.get("layer_types") or ()) == 1:
        attention = replace(attention, window=read_windows(config, 1)[0])
    return llama.model(config, attention, llama.mlp(config, has_bias("down_proj")))


def _taps(config: ModelConfig, layers: int) -> tuple[int, ...]:
    """An id counts the layers before a tap.

    Inside `eagle_config`, SpecForge and Model Optimizer name the last of those layers instead, and
    other trainers do not. Only the lists of those two start below 2.
    """
    at_top = config.has(_TAPS)
    section = config if at_top else config.section("eagle_config")
    if not (ids := section.values.get(_TAPS)):
        taps = [2, layers // 2, layers - 3]
    elif isinstance(ids, list) and all(type(each) is int for each in ids):
        taps = ids if at_top or min(ids) > 1 else [each + 1 for each in ids]
    else:
        section.refuse(_TAPS, ids)
    if len(set(taps)) < len(taps) or not all(0 <= tap <= layers for tap in taps):
        raise StartupError(
            f"its {_TAPS} are {ids or taps}, which do not fit a model of {layers} layers."
        )
    return tuple(sorted(taps))
