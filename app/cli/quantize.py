"""`tailrace quantize`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from ..quantizer.settings import QuantizeSettings
from .flags import with_settings

_ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP


@with_settings
def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to make. It must not exist.")],
    *,
    settings: QuantizeSettings,
) -> None:
    """Write a GPTQ checkpoint of MODEL, calibrated on your text."""
    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _unwind)
    from ..quantizer.run import run

    result = run(model, out, settings)
    print(
        f"Wrote {out}. Perplexity on {result.held_out_tokens} held-out tokens: "
        f"{result.perplexity_before:.3f} before, {result.perplexity_after:.3f} after."
    )


def _unwind(number: int, _: object) -> None:
    """Exit as after Ctrl-C, which removes the half-written checkpoint."""
    for repeated in (*_ENDING_SIGNALS, signal.SIGINT):
        signal.signal(repeated, signal.SIG_IGN)  # a second one would interrupt the removal
    raise SystemExit(128 + number)
