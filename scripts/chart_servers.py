#!/usr/bin/env python3
"""Turn the output of compare_servers.py on the 8B shape into a Markdown table and an SVG chart."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from ceiling import SHAPES, ceiling

from tailrace.bench.workloads import WORKLOADS

SERVERS = {"tailrace": ("Tailrace", "#0b7285"), "vllm": ("vLLM", "#adb5bd")}


def bars(top: int, workload: str, rates: dict[str, float], limit: float) -> str:
    parts = [f'<text x="10" y="{top + 22}">{workload}</text>']
    for place, (server, (name, colour)) in enumerate(SERVERS.items()):
        y, width = top + 18 * place, round(480 * rates[server] / limit)
        parts.append(f'<rect x="70" y="{y}" width="{width}" height="16" fill="{colour}"/>')
        parts.append(f'<text x="{76 + width}" y="{y + 13}">{name} {rates[server]:,.0f}</text>')
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--terabytes-per-s", type=float, default=4.3, help="3.05 for an H100")
    parser.add_argument("--teraflops", type=float, default=690, help="sustained, in bf16")
    args = parser.parse_args()
    runs = defaultdict[tuple[str, str], list[float]](list)
    for run in map(json.loads, args.runs.read_text().splitlines()):
        if "workload" in run:
            runs[run["workload"], run["server"]].append(run["output_tokens_per_s"])

    print("| Workload | Tailrace | vLLM | Ratio | Ceiling | Tailrace's share | vLLM's |")
    print("|---" * 7 + "|")
    groups = []
    for name in [each for each in WORKLOADS if (each, "tailrace") in runs]:
        limit = ceiling(
            SHAPES["8b"], WORKLOADS[name], args.terabytes_per_s * 1e12, args.teraflops * 1e12
        )
        both = [runs[name, server] for server in SERVERS]
        ours, theirs = map(median, both)
        cells = [f"{median(r):,.0f} ({min(r):,.0f} to {max(r):,.0f})" for r in both]
        cells += [f"{ours / theirs:.3f}", f"{limit:,.0f}", f"{ours / limit:.0%}"]
        print(f"| `{name}` | {' | '.join(cells)} | {theirs / limit:.0%} |")
        groups.append(bars(36 + 48 * len(groups), name, {"tailrace": ours, "vllm": theirs}, limit))
    height = 40 + 48 * len(groups)
    args.chart.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {height}" width="640" '
        'font-family="sans-serif" font-size="13">\n'
        f'<rect width="640" height="{height}" fill="white"/>\n'
        '<text x="10" y="20">Output tokens per second, scaled to each workload\'s ceiling</text>\n'
        f'<path d="M550 28V{height - 8}" stroke="#868e96" stroke-dasharray="4"/>\n'
        '<text x="530" y="20">ceiling</text>\n' + "\n".join(groups) + "\n</svg>\n"
    )


if __name__ == "__main__":
    main()
