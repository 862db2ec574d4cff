"""The shipped scrape config, alerts and dashboard, in a real Prometheus."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.server import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/tailrace.json").read_text())


@pytest.fixture(scope="module")
def prometheus(program, tiny_server, tmp_path_factory):
    """Asks its API. Only the target's address differs from what is shipped."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = shutil.copytree(DEPLOY / "prometheus", folder / "config") / "prometheus.yml"
    target = tiny_server.url.removeprefix("http://")
    config.write_text(config.read_text().replace("tailrace:8000", target))
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"
    flags += ("--scrape.discovery-reload-interval=100ms",)  # or it first waits for 5 s
    command = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    with psutil.Popen(command) as process:
        try:
            # Go first binds sockets that it never listens on, to see what the host supports.
            (listener,) = wait_until(
                lambda: [each for each in process.net_connections() if each.status == "LISTEN"]
            )
            url = f"http://127.0.0.1:{listener.laddr.port}"
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                wait_until(lambda: http.get("/-/ready").is_success)
                yield lambda path, **params: http.get(f"/api/v1/{path}", params=params).json()[
                    "data"
                ]
        finally:
            process.kill()


def test_every_dashboard_query_has_data(prometheus, tiny_server):
    def values(query):
        query = query.replace("$__rate_interval", "1m").replace("$model", "tiny")
        return [float(series["value"][1]) for series in prometheus("query", query=query)["result"]]

    def load_has_been_scraped():
        tiny_server.complete(prompt="The same long opening. " * 4, max_tokens=8, ignore_eos=True)
        return any(values("rate(tailrace:prefix_cache_hits_total[1m])"))

    wait_until(load_has_been_scraped)
    may_be_zero = "Batch", "Cache in use", "Worker", "Preemptions", "Draft"
    assert DASHBOARD["panels"]
    for panel in DASHBOARD["panels"]:
        assert panel["targets"]
        for target in panel["targets"]:
            found = values(target["expr"])
            assert found, target
            assert all(map(math.isfinite, found)), target
            assert any(found) or panel["title"].startswith(may_be_zero), target
    (variable,) = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((.+), (.+)\)", variable["query"]).groups()
    assert prometheus(f"label/{label}/values", **{"match[]": metric}) == ["tiny"]


def test_the_alerts_are_quiet_and_name_real_metrics(prometheus):
    wait_until(lambda: prometheus("query", query="tailrace:num_requests_running")["result"])
    known = set(prometheus("label/__name__/values"))
    (group,) = prometheus("rules")["groups"]
    assert len(group["rules"]) == 4
    for rule in group["rules"]:
        assert rule["state"] == "inactive"
        assert set(re.findall(r"tailrace:\w+", rule["query"])) <= known


def test_each_alert_fires_when_it_should(program):
    cases = Path(__file__).with_name("alert_cases.yml")
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)
