"""GET /metrics behind one address: every replica's series, told apart by a `replica` label."""

import time
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

SECONDS_BETWEEN_REPORTS = 1
_SECONDS_UNTIL_GONE = 10


class Metrics:
    """Replicas report to this deployment. Asking them would fail just when they are full."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, bytes]] = {}

    async def report(self, replica: str, page: bytes) -> None:
        self._reports[replica] = time.monotonic(), page

    async def page(self) -> bytes:
        return generate_latest(self._merged())

    async def load(self) -> int:
        families = (f for f in self._merged().collect() if f.name == "tailrace:num_requests_open")
        return int(sum(sample.value for family in families for sample in family.samples))

    def _merged(self) -> Collector:
        oldest = time.monotonic() - _SECONDS_UNTIL_GONE
        self._reports = {name: last for name, last in self._reports.items() if last[0] > oldest}
        return _Merged({name: page for name, (_, page) in self._reports.items()})


class _Merged(Collector):
    def __init__(self, pages: dict[str, bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                empty = Metric(family.name, family.documentation, family.type)
                merged = families.setdefault(family.name, empty)
                for sample in family.samples:
                    labels = sample.labels | {"replica": replica}
                    merged.add_sample(sample.name, labels, sample.value)
        return families.values()
