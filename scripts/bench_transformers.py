#!/usr/bin/env python3
"""Time transformers' `generate` on the workloads of `tailrace bench`, with no HTTP in between.

Each round of clients is one batch, which suits workloads whose requests are all of one length.
"""

import argparse
import json
import time

import torch
import transformers

from tailrace.bench.workloads import WORKLOADS, Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()

    pairs = transformers.AutoConfig.from_pretrained(args.model).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(args.model, dtype=args.dtype).to(args.device)

    def generate(jobs: list[Job]) -> int:
        prompts, count = torch.tensor([job.prompt for job in jobs]), jobs[0].max_tokens
        output = model.generate(
            input_ids=prompts.to(args.device),
            attention_mask=torch.ones_like(prompts, device=args.device),
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
        )
        return len(output.cpu()) * count

    for name in args.workloads:
        workload = WORKLOADS[name]
        generate(workload.warm_up_jobs())
        jobs, size, began = workload.jobs(), workload.clients, time.perf_counter()
        tokens = sum(generate(jobs[at : at + size]) for at in range(0, len(jobs), size))
        print(json.dumps({name: round(tokens / (time.perf_counter() - began), 1)}), flush=True)


if __name__ == "__main__":
    main()
