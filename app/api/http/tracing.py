"""Decides from the OTEL_* variables whether to trace. Only then is OpenTelemetry imported."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...errors import StartupError

if TYPE_CHECKING:
    from .spans import Tracer

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_tracing() -> Iterator["Tracer | None"]:
    """Leaving sends the spans that still wait."""
    try:
        tracer = _tracer() if _wanted() else None
    except StartupError as error:  # a platform may set the variables for all that it runs
        log.warning("Tracing is off: %s", error)
        tracer = None
    try:
        yield tracer
    finally:
        if tracer:
            tracer.close()


def _wanted() -> bool:
    exporter = _variable("TRACES_EXPORTER")
    if _variable("SDK_DISABLED") == "true" or exporter == "none":
        return False
    if exporter and "otlp" not in exporter.split(","):
        raise StartupError(f"Tailrace cannot export to {exporter}; set OTEL_TRACES_EXPORTER=otlp.")
    return bool(exporter or _exporter_option("ENDPOINT"))


def _tracer() -> "Tracer":
    protocol = _exporter_option("PROTOCOL") or "http/protobuf"
    if protocol not in ("http/protobuf", "grpc"):
        raise StartupError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {protocol}."
        )
    try:
        from .spans import Tracer

        return Tracer(protocol)
    except ImportError:
        raise StartupError("it needs OpenTelemetry; install Tailrace's tracing extra.") from None
    except (ValueError, OSError) as error:
        raise StartupError(f"an OTEL_* variable is wrong ({error}); correct it.") from None


def _exporter_option(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
