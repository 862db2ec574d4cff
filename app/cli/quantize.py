"""`tailrace quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from ..quantizer.settings import QuantizeSettings
from .flags import with_settings


@with_settings
def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to make. It must not exist.")],
    *,
    settings: QuantizeSettings,
) -> None:
    """Write a GPTQ checkpoint of MODEL, calibrated on your text."""
    from ..quantizer.run import run

    result = run(model, out, settings)
    print(
        f"Wrote {out}. Perplexity on {result.held_out_tokens} held-out tokens: "
        f"{result.perplexity_before:.3f} before, {result.perplexity_after:.3f} after."
    )
