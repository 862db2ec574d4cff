"""Random draft heads in the published layouts, with references that share no code with Tailrace.

A reference takes the states at positions 0 to n and the tokens at 1 to n + 1, and returns the state
that follows the last, and the logits of token n + 2.
"""

import json
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support import hybrids, tiny
from tests.support.variants import EXPERTS, edit_tensors

VOCAB, WIDTH = tiny.VOCAB + tiny.SPARE_ROWS, tiny.LLAMA["hidden_size"]
TAPS = "eagle_aux_hidden_state_layer_ids"


def rms(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _random(shapes):
    torch.manual_seed(1)
    return {
        name: 0.15 * torch.randn(shape) if shape[1:] else 1 + 0.2 * torch.randn(shape)
        for name, shape in shapes.items()
    }


@dataclass
class Eagle:
    """After the EAGLE-3 paper, and the variants that `speculators` documents."""

    target: torch.nn.Module
    taps: tuple  # into transformers' hidden_states, whose first is the embedding; or none
    nested: bool = False  # the layout of `speculators`
    width: int = WIDTH
    draft_vocab: int = 100
    own_embedding: bool = False
    qk_norms: bool = False
    window: int = 0
    flags: tuple = ()
    heads, kv_heads, head_dim, theta = 4, 2, 16, 700.0

    def save(self, folder, **extra):
        width, dim, tapped = self.width, self.head_dim, self.target.config.hidden_size
        layer = {
            "self_attn.q_proj": (self.heads * dim, 2 * width),
            "self_attn.k_proj": (self.kv_heads * dim, 2 * width),
            "self_attn.v_proj": (self.kv_heads * dim, 2 * width),
            "self_attn.o_proj": (width, self.heads * dim),
            "mlp.gate_proj": (56, width),
            "mlp.up_proj": (56, width),
            "mlp.down_proj": (width, 56),
        }
        norms = "hidden_norm", "input_layernorm", "post_attention_layernorm"
        layer |= dict.fromkeys(norms, (width,))
        if self.qk_norms:
            layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (dim,))
        outer = {"fc": (width, (len(self.taps) or 3) * tapped), "norm": (width,)}
        if self.draft_vocab:
            outer["lm_head"] = self.draft_vocab, width
        if self.own_embedding:
            outer["embed_tokens"] = VOCAB, width
        if "norm_before_fc" in self.flags:
            outer["input_norm"] = (len(self.taps) * tapped,)
        if "fc_norm" in self.flags:
            outer |= {f"fc_norm.{index}": (tapped,) for index in range(len(self.taps))}
        self.weights, path = _random(layer | outer), "layers.0." if self.nested else "midlayer."
        tensors = {f"{path * (n in layer)}{n}.weight": t for n, t in self.weights.items()}

        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB}
        config |= {"hidden_size": width, "intermediate_size": 56, "num_hidden_layers": 1}
        config |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        config |= {"head_dim": dim, "rope_theta": self.theta, "max_position_embeddings": 32}
        if self.window:
            config |= {"sliding_window": self.window, "layer_types": ["sliding_attention"]}
        if self.nested:
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
            config |= {"norm_before_residual": False, "target_hidden_size": tapped}
        self.ids = torch.arange(VOCAB)
        if self.draft_vocab:
            preference = torch.rand(VOCAB).index_fill_(0, torch.tensor(list(b"abc")), 1)
            self.ids = preference.topk(self.draft_vocab).indices  # not every trainer sorts
            tensors["d2t"] = self.ids - torch.arange(self.draft_vocab)
            tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.ids)
            config["draft_vocab_size"] = self.draft_vocab
        folder.mkdir(exist_ok=True)
        config |= dict.fromkeys(self.flags, True) | extra
        (folder / "config.json").write_text(json.dumps(config))
        if self.nested:
            save_file(tensors, folder / "model.safetensors")
        else:
            torch.save(tensors, folder / "pytorch_model.bin")
        return str(folder)

    def states(self, tokens):
        unnormed, norm = [], self.target.model.norm
        with norm.register_forward_pre_hook(lambda _, inputs: unnormed.extend(inputs)):
            *hidden, last = self.target(
                torch.tensor([tokens]), output_hidden_states=True
            ).hidden_states
        if not self.taps:
            return last[0]
        hidden += unnormed
        parts, w = [hidden[tap][0] for tap in self.taps], self.weights
        if "fc_norm" in self.flags:
            parts = [rms(part, w[f"fc_norm.{index}"]) for index, part in enumerate(parts)]
        joined = torch.cat(parts, 1)
        return (rms(joined, w["input_norm"]) if "input_norm" in w else joined) @ w["fc"].T

    def __call__(self, states, tokens):
        w, at = self.weights, torch.arange(len(tokens))
        embedded = w.get("embed_tokens", self.target.get_input_embeddings().weight)[tokens]
        normed = rms(states, w["hidden_norm"])
        x = torch.cat([rms(embedded, w["input_layernorm"]), normed], 1)
        q, k, v = (
            (x @ w[f"self_attn.{part}_proj"].T).unflatten(1, (-1, self.head_dim)).transpose(0, 1)
            for part in "qkv"
        )
        if self.qk_norms:
            q, k = rms(q, w["self_attn.q_norm"]), rms(k, w["self_attn.k_norm"])
        angles = at[:, None] * self.theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        turned = (torch.complex(*each.chunk(2, -1)) * (1j * angles).exp() for each in (q, k))
        q, k = (torch.cat([each.real, each.imag], -1) for each in turned)
        first = -self.window
        attended = F.scaled_dot_product_attention(
            q[:, -1:], k[:, first:], v[:, first:], enable_gqa=True
        )
        x = (normed if "norm_before_residual" in self.flags else states)[-1]
        x = x + w["self_attn.o_proj"] @ attended.flatten()
        y = rms(x, w["post_attention_layernorm"])
        x = x + w["mlp.down_proj"] @ (F.silu(w["mlp.gate_proj"] @ y) * (w["mlp.up_proj"] @ y))
        final, logits = rms(x, w["norm"]), torch.full((VOCAB,), -torch.inf)
        logits[self.ids] = w.get("lm_head", self.target.lm_head.weight) @ final
        return final if "norm_output" in self.flags else x, logits


class Mtp:
    """After the DeepSeek-V3 report. The layer and its final norm are a transformers model."""

    def __init__(self, name, folder):
        """Saves a variant or a hybrid, with a prediction layer."""
        self.is_qwen = name in hybrids.HYBRIDS
        if self.is_qwen:
            self.target = hybrids.save_hybrid(name, folder)
            changes = {"layer_types": ["full_attention"], "num_hidden_layers": 1}
            self.block = hybrids.random_hybrid(name, **changes)
            path, final = "mtp.layers.0.", "mtp.norm"
            names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"
        else:
            variant = EXPERTS[name]
            self.target = variant.save(folder)
            changes = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
            changes |= {"mlp_layer_types": ["sparse"]} if name.endswith("lite") else {}
            self.block = tiny.random_model(variant.model_type, **variant.config | changes)
            path = f"model.layers.{self.target.config.num_hidden_layers}."
            final, names = (
                f"{path}shared_head.norm",
                [path + n for n in ("enorm", "hnorm", "eh_proj")],
            )
            tiny.edit_json(folder / "config.json", ["num_mtp_layers"], num_nextn_predict_layers=1)
        own = _random(dict(zip(names, [(WIDTH,), (WIDTH,), (WIDTH, 2 * WIDTH)], strict=True)))
        self.embedding_norm, self.state_norm, self.merge = own.values()

        self.block.save_pretrained(folder / "block")
        saved, first = load_file(folder / "block/model.safetensors"), "model.layers.0."
        saved = {n.replace("language_model.", ""): t for n, t in saved.items()}
        added = {n.replace(first, path): t for n, t in saved.items() if first in n}
        own[final] = saved["model.norm.weight"]
        if not self.is_qwen:  # the published files repeat these
            own[f"{path}embed_tokens"] = self.target.model.embed_tokens.weight.data
            own[f"{path}shared_head.head"] = self.target.lm_head.weight.data
        edit_tensors(folder, lambda ts: ts | added | {f"{n}.weight": t for n, t in own.items()})

    def states(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state[0]

    def __call__(self, states, tokens):
        eps, embedded = (
            self.target.config.rms_norm_eps,
            self.target.model.embed_tokens.weight[tokens],
        )
        pairs = (embedded, self.embedding_norm), (states, self.state_norm)
        merged = torch.cat([rms(x, w + self.is_qwen, eps) for x, w in pairs], 1) @ self.merge.T
        state = self.block.model(inputs_embeds=merged[None]).last_hidden_state[0, -1]
        return state, self.target.lm_head(state)


def watch_drafts(offline):
    """Returns a list that gathers (the text so far, its drafts, their logits) for each round."""
    runner, rounds, logits = offline.runner, [], {}
    sampler = runner._head._sampler
    forward, draw = runner.forward, sampler.draw

    def watched_draw(hidden, wanted):
        positions = wanted.positions + sampler.shifts[: len(wanted.positions)].cpu().numpy()
        places = zip(wanted.seq_indices.tolist(), positions.tolist(), strict=True)
        drawn = draw(hidden, wanted)
        logits.update(zip(places, drawn[1].to("cpu", torch.float32, copy=True), strict=True))
        return drawn

    def watched_forward(plan):
        step = forward(plan)
        for d in step.drafted:
            text = runner.table.tokens[d.seq_index, : d.start + d.count].tolist()
            own = [logits[d.seq_index, d.start + depth] for depth in range(d.count)]
            rounds.append((text[: d.start], text[d.start :], torch.stack(own)))
        return step

    runner.forward, sampler.draw = watched_forward, watched_draw
    return rounds


@torch.no_grad()
def logit_errors(reference, rounds):
    """For each round, how far its logits are from the reference's, at most."""
    errors, known = [], []
    for text, drafts, got in sorted(rounds, key=lambda each: -len(each[0])):
        states = next((s for longer, s in known if longer[: len(text)] == text), None)
        if states is None:
            known.append((text, states := reference.states(text)))
        states, tokens, wanted = states[: len(text) - 1], text[1:], []
        for draft in drafts:
            state, logits = reference(states, tokens)
            states, tokens = torch.cat([states, state[None]]), [*tokens, draft]
            wanted.append(logits)
        errors.append((got.clamp(min=-99) - torch.stack(wanted).clamp(min=-99)).abs().max())
    return torch.stack(errors)
