"""A model with a draft model that is often right."""

import copy

import torch
from msgspec.structs import replace

from tests.support import tiny


def save_pair(folder, **config):
    """The draft model is the first layer of six, and the other five change little."""
    model = tiny.tiny_llama(num_hidden_layers=6, **config)
    with torch.no_grad():
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= 0.05
            layer.mlp.down_proj.weight *= 0.05
    draft = copy.deepcopy(model)
    draft.model.layers, draft.config.num_hidden_layers = draft.model.layers[:1], 1
    return tiny.save(model, folder / "large"), tiny.save(draft, folder / "draft")


def generate(offline, *batches, tokens=48, **ready):
    """Run batches of (prompt, sampling) in turn on an empty cache. Returns outputs and engine.

    Drafts count as free, so that the scheduler never backs off.
    """
    drafter = offline.ready.drafter
    free = drafter and replace(drafter, token_cost=0, wait_cost=0, pass_cost=0)
    offline.reset(**{"drafter": free} | ready)
    outputs = [output for batch in batches for output in offline.run_each(batch, tokens)]
    return outputs, offline.engine


def assert_mixed_verdicts(stats):
    assert 0 < stats.accepted_tokens < stats.draft_tokens
