"""A request's spans. Those of its generation are written at its end, from four timestamps."""

import os
import time
from importlib import import_module
from itertools import pairwise
from typing import Any

from fastapi import FastAPI
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, StatusCode, format_trace_id, set_span_in_context
from starlette.types import ASGIApp, Receive, Scope, Send

from ...generation.generation import Generation
from ...generation.work import Work
from .dialect import dialect_of
from .request_log import PROBES, record_of

_SERVER_SPAN = "tailrace.span"
_PHASES = ("queue", "prefill", "decode")


class Tracer:
    def __init__(self, protocol: str) -> None:
        transport = protocol.removesuffix("/protobuf")
        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
        named = Resource.create({SERVICE_NAME: "tailrace"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("tailrace")

    def close(self) -> None:
        self._provider.shutdown()

    def instrument(self, app: FastAPI, model: str) -> ASGIApp:
        chosen = {"OTEL_PYTHON_EXCLUDED_URLS", "OTEL_PYTHON_FASTAPI_EXCLUDED_URLS"} & {*os.environ}
        FastAPIInstrumentor.instrument_app(
            app,
            server_request_hook=_note_server_span,
            tracer_provider=self._provider,
            excluded_urls=None if chosen else ",".join(f"{path}$" for path in PROBES),
            exclude_spans=["receive", "send"],  # there would be one for each token
        )

        async def traced(scope: Scope, receive: Receive, send: Send) -> None:
            scope["query_string"] = b""  # no route reads it, and a client may have put a key there
            try:
                await app(scope, receive, send)
            finally:
                if _SERVER_SPAN in scope and (work := record_of(scope).work):
                    operation = dialect_of(scope).operation(scope["path"])
                    self._write(scope[_SERVER_SPAN], work, operation, model)

        return traced

    def _write(self, parent: Span, work: Work, operation: str, model: str) -> None:
        now = time.monotonic()
        epoch = time.time() - now
        starts = work.arrived_at, work.admitted_at, work.first_token_at
        moments = [*filter(None, starts), work.finished_at or now]
        marks = [int((epoch + moment) * 1e9) for moment in moments]
        whole = self._tracer.start_span(
            f"{operation} {model}",
            set_span_in_context(parent),
            attributes=_attributes(work, operation, model),
            start_time=marks[0],
        )
        if error := work.error:
            whole.set_attribute("error.type", getattr(error, "code", None) or type(error).__name__)
            whole.set_status(StatusCode.ERROR)  # with no message, which may quote the request
        # A request that was cut short lacks the later phases.
        for phase, (start, end) in zip(_PHASES, pairwise(marks), strict=False):
            self._tracer.start_span(phase, set_span_in_context(whole), start_time=start).end(end)
        whole.end(marks[-1])


def _note_server_span(span: Span, scope: dict[str, Any]) -> None:
    if span.is_recording():
        scope[_SERVER_SPAN], record = span, record_of(scope)
        record.trace_id = format_trace_id(span.get_span_context().trace_id)
        span.set_attribute("tailrace.request_id", record.id)


def _attributes(work: Work, operation: str, model: str) -> dict[str, Any]:
    usage = work.usage
    common = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "tailrace",
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "tailrace.outcome": work.outcome,
    }
    if not isinstance(work, Generation):
        return common
    first, reasons = work.choices[0].seq, [c.finish_reason for c in work.choices]
    return common | {
        "gen_ai.request.choice.count": work.options.n,
        "gen_ai.request.max_tokens": first.max_tokens,
        "gen_ai.request.temperature": first.sampling.temperature,
        "gen_ai.request.top_p": first.sampling.top_p,
        "gen_ai.response.finish_reasons": [reason for reason in reasons if reason],
        "gen_ai.usage.output_tokens": usage.completion_tokens,
    }
