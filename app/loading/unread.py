"""The tensors that a model has left unread."""

import logging

from .checkpoint import Checkpoint
from .model_config import ModelConfig

log = logging.getLogger(__name__)


def check_unread(checkpoint: Checkpoint, config: ModelConfig) -> None:
    leftovers = (  # that old checkpoints carry, and nothing reads
        "attn.bias",
        "attention.bias",
        "masked_bias",
        "inv_freq",
        *(".input_scale", ".k_scale", ".v_scale", ".kv_scale"),  # FP8's, for fixed scaling
        "coder.embed_tokens.weight",
        "EncDecAttention.relative_attention_bias.weight",
    )
    unread = sorted(name for name in checkpoint.unread if not name.endswith(leftovers))
    if unread:
        log.warning("config.json has no use for %d tensors, such as %s.", len(unread), unread[0])
