"""Trains a small EAGLE-3 head for a small chat model, and checks that Tailrace accepts it as often.

    python scripts/train_eagle.py HuggingFaceTB/SmolLM2-135M-Instruct HEAD

The model writes its own questions and answers. The head is saved in the layout of the published
ones. Its code here shares nothing with Tailrace's, so a wrong wiring in either shows as two rates
that differ. It is meant for a Llama of ChatML's syntax, and for a GPU.
"""

import argparse
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from bench_speculation import always_drafting, counters, post
from safetensors.torch import save_file
from serving import running
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from tailrace import LLM

DEPTH = 3  # drafts in a step
QUESTION_TOKENS = 48
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


@dataclass(frozen=True)
class Text:
    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Data:
    """Texts, padded to one length, with what the model computes for them."""

    tokens: Tensor
    in_answer: Tensor
    tapped: Tensor  # three layers' inputs, side by side
    final: Tensor  # what the model's own head reads

    def __getitem__(self, rows: Tensor) -> "Data":
        return Data(*(tensor[rows] for tensor in vars(self).values()))


class Head(nn.Module):
    def __init__(self, model: Any, token_ids: Tensor) -> None:
        super().__init__()
        config, self.frozen, self.token_ids = model.config, [model.model], token_ids
        width, self.head_dim = config.hidden_size, config.head_dim
        widths = {"q": config.num_attention_heads} | dict.fromkeys("kv", config.num_key_value_heads)
        attention = {
            f"{name}_proj": nn.Linear(2 * width, heads * self.head_dim, bias=False)
            for name, heads in widths.items()
        }
        attention["o_proj"] = nn.Linear(widths["q"] * self.head_dim, width, bias=False)
        norms = "hidden_norm", "input_layernorm", "post_attention_layernorm"
        self.midlayer = nn.ModuleDict(
            {name: nn.RMSNorm(width, config.rms_norm_eps) for name in norms}
            | {"self_attn": nn.ModuleDict(attention), "mlp": llama.LlamaMLP(config)}
        )
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, len(token_ids), bias=False)
        self.lm_head.weight.data = model.lm_head.weight[token_ids].float()
        self.scales = torch.ones(3 * width, device=DEVICE)  # of the taps; saved as part of `fc`

    def forward(self, data: Data) -> list[Tensor]:
        """For each depth d, the logits at position i of token i + d + 2.

        A draft sees the keys made from the model's states up to i, and those of the drafts before.
        """
        layer, model, length = self.midlayer, self.frozen[0], data.tokens.shape[1]
        attention, positions = layer.self_attn, torch.arange(length, device=DEVICE)
        state, keys, values, logits = self.fc(data.tapped * self.scales).float(), [], [], []
        for depth in range(DEPTH):
            embedded = model.embed_tokens(data.tokens.roll(-1 - depth, 1)).float()
            x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(state)], 2)
            q, k, v = (
                attention[f"{name}_proj"](x).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
                for name in "qkv"
            )
            q, k = llama.apply_rotary_pos_emb(q, k, *model.rotary_emb(q, positions[None] + depth))
            keys.append(k.repeat_interleave(q.shape[1] // k.shape[1], 1))
            values.append(v.repeat_interleave(q.shape[1] // v.shape[1], 1))
            offsets = positions[:, None] - positions
            sees = torch.cat([offsets >= 0, *[offsets == 0] * depth], 1)
            mixed = F.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), sees
            )
            state = state + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            logits.append(self.lm_head(self.norm(state)))
        return logits

    def save(self, config: Any, folder: Path) -> None:
        weights = self.state_dict() | {"fc.weight": self.fc.weight.data * self.scales}
        tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in weights.items()}
        ids = self.token_ids.cpu()
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), ids)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        own = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
        own |= {"draft_vocab_size": len(ids), "tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | own, indent=2))


def write_texts(settings: argparse.Namespace) -> tuple[list[Text], list[Text]]:
    """Those to train on, and those held out, which are greedy and answer other questions."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    turn = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
    limits = {"max_num_seqs": 512, "max_model_len": 512, "kv_cache_tokens": 2**17}
    with LLM(settings.model, max_num_batched_tokens=2048, **limits) as llm:
        openings = [turn.partition("\0")[0]] * settings.texts
        asked = llm.generate(openings, max_tokens=QUESTION_TOKENS, temperature=1, top_p=0.95)
        questions = dict.fromkeys(each.text for each in asked)
        chats = [[{"role": "user", "content": text}] for text in questions]
        held_out, half = settings.held_out, len(chats) // 2
        answers = llm.chat(chats[:half], max_tokens=settings.tokens, temperature=0)
        answers += llm.chat(chats[half:], max_tokens=settings.tokens, temperature=0.8)
    texts = [Text(each.prompt_token_ids, each.token_ids) for each in answers]
    return texts[held_out:], texts[:held_out]


@torch.no_grad()
def read_texts(model: Any, texts: list[Text]) -> Data:
    length = -(-max(len(text.prompt + text.answer) + DEPTH + 1 for text in texts) // 16) * 16
    tokens = torch.zeros(len(texts), length, dtype=torch.long)
    in_answer = torch.zeros_like(tokens, dtype=torch.bool)
    for row, text in enumerate(texts):
        tokens[row, : len(text.prompt + text.answer)] = torch.tensor(text.prompt + text.answer)
        in_answer[row, len(text.prompt) : len(text.prompt + text.answer)] = True
    width, layers = model.config.hidden_size, model.config.num_hidden_layers
    states = torch.empty(*tokens.shape, 4 * width, dtype=DTYPE, device=DEVICE)
    for batch, out in zip(tokens.to(DEVICE).split(128), states.split(128), strict=True):
        hidden = model.model(batch, output_hidden_states=True, use_cache=False).hidden_states
        torch.cat([hidden[index] for index in (2, layers // 2, layers - 3, -1)], 2, out=out)
    return Data(tokens.to(DEVICE), in_answer.to(DEVICE), *states.split(3 * width, 2))


def train(model: Any, data: Data, settings: argparse.Namespace) -> Head:
    """On the model's own distribution over the most frequent tokens, for a fixed time."""
    counts = data.tokens[data.in_answer].bincount(minlength=model.config.vocab_size)
    head = Head(model, counts.topk(settings.draft_vocab_size).indices.sort().values).to(DEVICE)
    head.scales = data.tapped[:64][data.in_answer[:64]].float().square().mean(0).rsqrt()
    teacher = model.lm_head.weight[head.token_ids]
    optimizer = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    began, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - began) / settings.seconds) < 1:
        steps += 1
        rate = 2e-3 * min(steps / 50, 1) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = rate
        batch = data[torch.randint(len(data.tokens), (settings.batch_size,), device=DEVICE)]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            wanted, loss = (batch.final @ teacher.T).softmax(2), torch.zeros((), device=DEVICE)
            for depth, logits in enumerate(head(batch)):
                matches = logits[:, : -depth - 2].log_softmax(2) * wanted[:, depth + 1 : -1]
                counted = batch.in_answer[:, depth + 2 :]
                loss -= 0.8**depth * (matches.sum(2) * counted).sum() / counted.sum()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
    print(f"Trained for {steps} steps, to a loss of {loss.item():.2f}.", flush=True)
    return head


@torch.no_grad()
def expected_acceptance(
    head: Head, data: Data, texts: list[Text], max_tokens: int
) -> tuple[int, int]:
    """Drafts accepted and made, on a walk through each answer as a server would take it."""
    accepted = drafted = 0
    for row, text in enumerate(texts):
        logits = head(data[torch.tensor([row])])
        guesses = [head.token_ids[each[0].argmax(1)].tolist() for each in logits]
        tokens, known = text.prompt + text.answer, len(text.prompt) + 1
        while known < len(tokens):
            drafts = [each[known - 2] for each in guesses]
            del drafts[len(text.prompt) + max_tokens - 1 - known :]  # the last token needs none
            right = [a == b for a, b in zip(drafts, tokens[known:], strict=False)]
            count = [*right, False].index(False)
            accepted, drafted, known = accepted + count, drafted + len(drafts), known + count + 1
    return accepted, drafted


def served_acceptance(settings: argparse.Namespace, texts: list[Text]) -> tuple[int, int]:
    flags = ["--speculate", str(settings.head), "--max-num-seqs", "4", "--kv-cache-tokens", "4096"]
    flags += ["--max-num-batched-tokens", "2048", "--max-model-len", "512"]
    body = {"prompt": [text.prompt for text in texts], "max_tokens": settings.tokens}
    with running([*always_drafting(DEPTH), settings.model, *flags]) as server:
        choices = post(server, "/v1/completions", body | {"temperature": 0})["choices"]
        _, drafted, accepted = counters(server)
    same = sum(c["token_ids"] == text.answer for c, text in zip(choices, texts, strict=True))
    print(f"{same} of {len(texts)} answers are the same with drafts as without.")
    return int(accepted), int(drafted)


def report(name: str, texts: list[Text], accepted: int, drafted: int) -> None:
    """The share of tokens is the one to compare: a server drafts less where an answer may end."""
    share = accepted / sum(len(text.answer) for text in texts)
    print(
        f"{name}: {accepted} of {drafted} drafts accepted ({accepted / drafted:.1%}), "
        f"which are {share:.1%} of the tokens",
        flush=True,
    )


def main(settings: argparse.Namespace) -> None:
    training, held_out = write_texts(settings)
    tokens = sum(len(text.answer) for text in training)
    print(f"The model wrote {tokens} tokens in {len(training)} answers to train on.", flush=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=DTYPE)
    model = model.to(DEVICE).requires_grad_(False)
    head = train(model, read_texts(model, training), settings)
    head.save(model.config, settings.head)
    unseen = read_texts(model, held_out)
    report("Held out", held_out, *expected_acceptance(head, unseen, held_out, settings.tokens))
    torch.cuda.empty_cache()
    report("In Tailrace", held_out, *served_acceptance(settings, held_out))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("head", type=Path)
    sizes = {"texts": 5000, "held-out": 96, "tokens": 160, "draft-vocab-size": 8192}
    for name, default in (sizes | {"batch-size": 32, "seconds": 35}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    main(parser.parse_args())
