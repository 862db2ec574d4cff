#!/usr/bin/env python3
"""Time the first token after a new image, one request at a time, on a server that is running."""

import argparse
import base64
import io
import json
import statistics
import time
import urllib.request

import numpy as np
import PIL.Image

WARM_UPS = 3


def picture(side: int, kind: str) -> str:
    """Smooth, so that it compresses about as a photograph does, and new to any cache."""
    coarse = np.random.default_rng().integers(0, 256, (side // 16, side // 16, 3), np.uint8)
    PIL.Image.fromarray(coarse).resize((side, side)).save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(url: str, model: str, image: str) -> tuple[float, int]:
    """The seconds for a reply of one token, and the prompt's tokens."""
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "Hi"}]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    began = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        usage = json.load(response)["usage"]
    return time.perf_counter() - began, usage["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    for kind in "jpeg", "png":
        images = [picture(args.side, kind) for _ in range(WARM_UPS + args.repeats)]
        runs = [first_token(args.url, args.model, image) for image in images][WARM_UPS:]
        times = [seconds * 1000 for seconds, _ in runs]
        spread = f"{statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"
        print(f"{kind}: {spread}, {runs[0][1]} prompt tokens")


if __name__ == "__main__":
    main()
