"""Refuses a checkpoint with tensors that the model leaves out, unless they change nothing."""

import re
from collections.abc import Iterable

import torch

from ..errors import StartupError
from .checkpoint import STORED_MASK, Checkpoint
from .model_config import ModelConfig

_IMAGE_TOWER = (
    r"(\w+_)?(vision|visual|vit|image)(_\w+)?(\.|$)"
    r"|(multi_modal_projector|mm_projector|connector|resampler|mlp1)\."
)
IMAGE_TOWER_NAME = re.compile(rf"(^|\.)({_IMAGE_TOWER})")
_HARMLESS = (
    # Buffers that follow from the config
    r"(original_)?inv_freq$|(cos|sin)_cached$|rope\.freqs$|position_ids$|_float_tensor$",
    r"attn\.embed_positions$|embed_positions\.weights$|decoder\.version$|_extra_state$",
    # FP8's fixed scales for inputs and the cache. Inputs are scaled token by token instead.
    r"(\w+_proj_)?(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$",
    r"input_scale_ub$|prob_output_scale$",
    r"(input|output|[qkv]_bmm)_quantizer\._?(amax|scale)$",
    # compressed-tensors repeats each packed matrix's shape.
    r"weight_shape$",
    # Heads for other tasks
    r"(v_head|value_head|reward_head|score|classifier|multiple_choice_head|qa_outputs)\.",
    r"(pooler|seq_relationship)\.",
    # Layers that predict further tokens
    r"(mtp\w*|medusa_head)\.",
    # Towers for images and sound, and their projectors
    _IMAGE_TOWER,
    r"(\w+_)?(video|audio|speech|talker|token2wav)(_\w+)?(\.|$)",
    # The first T5 checkpoints have a table that cross-attention never uses.
    r"EncDecAttention\.relative_attention_bias\.weight$",
)
_HARMLESS_NAME = re.compile(rf"(^|\.)({'|'.join(_HARMLESS)})")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_T5_EMBEDDINGS = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"


def check_unread(checkpoint: Checkpoint, config: ModelConfig) -> None:
    """Call once the model has loaded."""
    refuse_unused(checkpoint.unread, checkpoint, config)


def refuse_unused(names: Iterable[str], checkpoint: Checkpoint, config: ModelConfig) -> None:
    unused = [name for name in sorted(names) if not is_harmless(name, checkpoint, config)]
    if unused:
        others = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise StartupError(
            f"config.json has no use for the tensor {unused[0]}{others}, so it describes another "
            "model than the weights do; correct it, or remove them from the checkpoint."
        )


def is_harmless(name: str, checkpoint: Checkpoint, config: ModelConfig) -> bool:
    """Whether the model gives the same logits without this tensor."""
    if _HARMLESS_NAME.search(name) or STORED_MASK.search(name) or _predicts_ahead(name, config):
        return True
    if name not in checkpoint.names:  # transformers has renamed it
        return False
    if name.endswith((".bias", ".weight_zero_point")):  # AutoGPTQ stores zeros for no bias
        return not checkpoint.raw(name).float().any()
    if name in _T5_EMBEDDINGS:
        used = next(filter(checkpoint.names.__contains__, _T5_EMBEDDINGS))
        return name != used and torch.equal(checkpoint.raw(name), checkpoint.raw(used))
    return False


def _predicts_ahead(name: str, config: ModelConfig) -> bool:
    """DeepSeek and GLM number their prediction layers on from the last real one."""
    if not (found := _LAYER_NUMBER.search(name)):
        return False
    text = config.text_config()
    extra = text.number("num_nextn_predict_layers", "num_mtp_modules", "num_mtp_layers", default=0)
    return bool(extra) and 0 <= int(found[1]) - text.size("num_hidden_layers") < extra
