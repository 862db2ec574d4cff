"""What can be checked of the container files without a Docker engine or Kubernetes."""

import json
import os
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tailrace.config import ServerSettings

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])
def test_compose_accepts_the_files(program, gpu):
    files = ["-f", "docker-compose.yml", *["-f", "docker-compose.gpu.yml"] * gpu]
    command = [program("docker-compose"), *files, "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert services.keys() == {"tailrace", "prometheus", "grafana", "jaeger"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" or any(Path(volume["source"]).iterdir())
    tailrace = services["tailrace"]
    assert ("deploy" in tailrace) == gpu
    hosts = tailrace["environment"]["TAILRACE_ALLOWED_HOSTS"]
    assert ServerSettings(allowed_hosts=[hosts]).hosts == ["tailrace"]
    assert tailrace["build"].get("args") == ({"TORCH_INDEX": ""} if gpu else None)


def test_the_images_health_check(tiny_server):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE)[1])

    def check(port):
        environment = os.environ | {"TAILRACE_PORT": str(port)}
        return subprocess.run([sys.executable, *arguments], env=environment).returncode

    assert check(tiny_server.http.base_url.port) == 0
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert check(silent.getsockname()[1]) == 1


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0]


def test_the_image_has_the_tested_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tested = {re.sub(r"\[.*]", "", line) for line in project["optional-dependencies"]["dev"]}
    lines = (ROOT / "deploy/constraints.txt").read_text().splitlines()
    extras = [project["optional-dependencies"][name] for name in ("quant", "ray", "tracing")]
    shipped = {name_of(line) for lines in (project["dependencies"], *extras) for line in lines}
    wanted = {line for line in tested if "==" in line and name_of(line) in shipped}
    assert {"torch", "transformers"} <= set(map(name_of, wanted))
    assert wanted <= {line for line in lines if not line.startswith("#")} <= tested
    assert re.search(r"PIP_CONSTRAINT=(\S+)\nCOPY deploy/constraints.txt \1\n", DOCKERFILE)


def test_the_manifest_suits_gke_and_the_alerts():
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"} in container["env"]
    ((label, value),) = pod["metadata"]["labels"].items()
    assert f'up{{{label}="{value}"}}' in (ROOT / "deploy/prometheus/alerts.yml").read_text()


def test_the_kubernetes_probes_have_routes(tiny_server):
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert tiny_server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
