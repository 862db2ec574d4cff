"""GET /metrics: the engine's counts, in Prometheus's format and under vLLM's names."""

from collections.abc import Iterator
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..engine.stats import Histogram
from ..generation.service import Service
from .http.lifetime import service_of

router = APIRouter()

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "tailrace:"


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Metrics for Prometheus."""
    text = generate_latest(_EngineCollector(service_of(request)))
    return Response(text, media_type=MEDIA_TYPE)


class _EngineCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._engine, self._model = service.engine, service.name

    def collect(self) -> Iterator[Metric]:
        scheduler, stats = self._engine.scheduler, self._engine.stats
        gauge, counter, histogram = self._gauge, self._counter, self._histogram
        yield gauge("num_requests_running", "Sequences in the batch.", len(scheduler.running))
        yield gauge("num_requests_waiting", "Sequences in the queue.", self._engine.waiting)
        yield gauge("num_requests_open", "Requests not yet fully answered.", stats.open_requests)
        yield gauge("kv_cache_usage_perc", "Share of blocks in use.", scheduler.cache.usage)
        yield counter("prompt_tokens", "Prompt tokens admitted.", stats.prompt_tokens)
        yield counter("generation_tokens", "Tokens generated.", stats.generation_tokens)
        yield counter("num_preemptions", "Sequences sent back to wait.", scheduler.preemptions)
        yield counter("prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries)
        yield counter("prefix_cache_hits", "Prompt tokens found cached.", stats.prefix_hits)
        yield counter("worker_restarts", "Recoveries from a lost worker.", stats.restarts)
        yield counter("spec_decode_num_draft_tokens", "Drafts verified.", stats.draft_tokens)
        yield counter("spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens)
        finished = CounterMetricFamily(
            _PREFIX + "request_success",
            "Sequences that ran to their end.",
            labels=["model_name", "finished_reason"],
        )
        for reason, count in stats.finished.items():
            finished.add_metric([self._model, reason], count)
        yield finished
        for name, description, values in (
            ("request_queue_time", "From arrival to admission.", stats.queue_time),
            ("time_to_first_token", "From arrival to a token.", stats.first_token),
            ("inter_token_latency", "From one token to the next.", stats.between_tokens),
            ("e2e_request_latency", "From arrival to the last token.", stats.end_to_end),
            ("request_prefill_time", "From admission to a token.", stats.prefill_time),
            ("request_decode_time", "From the first token to the last.", stats.decode_time),
            ("request_time_per_output_token", "A sequence's mean.", stats.time_per_token),
        ):
            yield histogram(f"{name}_seconds", description, values)
        yield histogram("request_prompt_tokens", "A sequence's prompt.", stats.prompt_length)
        yield histogram("request_generation_tokens", "Its output.", stats.output_length)
        yield histogram(
            "request_max_num_generation_tokens",
            "A request's longest output.",
            stats.longest_output,
        )

    def _gauge(self, name: str, description: str, value: float) -> Metric:
        family = GaugeMetricFamily(_PREFIX + name, description, labels=["model_name"])
        family.add_metric([self._model], value)
        return family

    def _counter(self, name: str, description: str, value: float) -> Metric:
        family = CounterMetricFamily(_PREFIX + name, description, labels=["model_name"])
        family.add_metric([self._model], value)
        return family

    def _histogram(self, name: str, description: str, values: Histogram) -> Metric:
        family = HistogramMetricFamily(_PREFIX + name, description, labels=["model_name"])
        bounds = [*map(str, values.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(values.counts), strict=True))
        family.add_metric([self._model], buckets, values.total)
        return family
