#!/usr/bin/env python3
"""Print the weight memory and perplexity of a model in each format, and perhaps its speed."""

import argparse
import asyncio
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from serving import TAILRACE, running

import tailrace
from tailrace.bench.client import measure
from tailrace.bench.workloads import WORKLOADS
from tailrace.config import EngineSettings, flag_name
from tailrace.loading.checkpoint import Checkpoint
from tailrace.loading.hub import fetch_model
from tailrace.loading.quant.integers import gptq_tensors
from tailrace.ops.quantized import Quantized, even_groups
from tailrace.protocol import Admission, Sampling, Start, StepPlan
from tailrace.quantizer.dataset import read_pieces
from tailrace.text.tokenizer import Tokenizer
from tailrace.worker.startup import load_runner

FORMATS = ["none", "int8", "fp8", "nf4", "fp4", "gptq", "nearest", "fp8-cache"]
LENGTH, GROUP_SIZE = 512, 64


def write_text(path: Path) -> None:
    """Python's language reference, which comes with Python, without its repeats."""
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    path.write_text("\n".join(paragraphs), "utf-8")


def write_nearest(source: Path, gptq: Path, folder: Path) -> None:
    """The GPTQ checkpoint again, with each weight simply rounded to the nearest of 16 levels."""
    shutil.copytree(gptq, folder)
    original = Checkpoint(source)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(gptq / file.name)
        for name in [name for name in tensors if name.endswith(".qweight")]:
            module = name.removesuffix("qweight")
            weight = original.raw(f"{module}weight").float()
            groups = weight.view(len(weight), -1, GROUP_SIZE)
            scales = (groups.abs().amax(2) / 7.5).half().float()
            codes = (groups / scales[:, :, None]).round().add(8).clamp(0, 15).byte().flatten(1)
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
            columns = even_groups(weight.shape[1], GROUP_SIZE, weight.device)
            parts = gptq_tensors(Quantized("int4", codes, scales, zeros, columns))
            tensors |= {module + part: tensor for part, tensor in parts.items()}
        save_file(tensors, file)


@torch.inference_mode()
def score(folder: Path, options: dict[str, str], pieces: list[list[int]]) -> tuple[int, float]:
    settings = EngineSettings.from_options(
        options | {"max_model_len": LENGTH, "kv_cache_tokens": LENGTH}
    )
    runner, ready = load_runner(Start(str(folder), settings, 2**30, 0, ""), lambda _: None)
    blocks, logprobs = [(0, 0, 0, list(range(ready.num_blocks)))], []
    for piece in pieces:
        admission = Admission(0, piece, LENGTH, Sampling(logprobs=0))
        plan = StepPlan([admission], blocks, [0], [0], [LENGTH], scored=[0])
        [entries] = runner.sample(runner.forward(plan), {})().prompt_logprobs
        logprobs += [entry.chosen for entry in entries]
    return ready.weight_bytes, float(torch.tensor(logprobs).mean().neg().exp())


def speeds(folder: Path, options: dict[str, str], workloads: list[str]) -> list[float]:
    flags = [f"{flag_name(name)}={value}" for name, value in options.items()]
    with running([*TAILRACE, str(folder), *flags]) as up:
        results = asyncio.run(measure(up.url, workloads, None, None))
    return [result.output_tokens_per_s for result in results]


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=[])
    parser.add_argument("--gptq", type=Path, help="a folder that keeps the GPTQ checkpoint")
    parser.add_argument("--samples", type=int, default=32, help="pieces to calibrate on")
    parser.add_argument("--pieces", type=int, default=16, help="pieces to score; 0 for none")
    args = parser.parse_args()
    source, text = fetch_model(args.model, EngineSettings()), scratch / "text.txt"
    write_text(text)
    _, held_out = read_pieces(str(text), Tokenizer.load(source), None, 8 * args.pieces or 1, LENGTH)
    folders = {"gptq": args.gptq or scratch / "gptq", "nearest": scratch / "nearest"}
    if folders.keys() & set(args.formats) and not folders["gptq"].exists():
        start = scratch / "start.txt"
        start.write_text(text.read_text("utf-8")[: text.stat().st_size // 2], "utf-8")
        options = {"group_size": GROUP_SIZE, "samples": args.samples, "sample_length": LENGTH}
        tailrace.quantize(source, folders["gptq"], dataset=start, **options)
    if "nearest" in args.formats:
        write_nearest(source, folders["gptq"], folders["nearest"])
    for name in args.formats:
        folder = folders.get(name, source)
        options = {} if name in ("none", *folders) else {"quantize": name}
        if name == "fp8-cache":
            options = {"kv_cache_dtype": "fp8"}
        cells = []
        if args.pieces:
            size, perplexity = score(folder, options, held_out)
            tokens = len(held_out) * (LENGTH - 1)
            cells += [f"{size / 1e6:.0f} MB", f"perplexity {perplexity:.3f} on {tokens} tokens"]
        if args.workloads:
            rates = zip(args.workloads, speeds(folder, options, args.workloads), strict=True)
            cells += [f"{workload} {rate:.1f} tokens/s" for workload, rate in rates]
        print(f"{name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
