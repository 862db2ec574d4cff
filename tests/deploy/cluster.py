"""A real Ray cluster on one machine. Each node is a network namespace with no route out."""

import contextlib
import ctypes
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_CLONE_NEWNET = 0x40000000
# Runs when its input closes, so also if the tests are killed.
_CLEAN_UP = """
read _
while pids=$(ip netns pids "$0") && [ -n "$pids" ]; do kill -9 $pids 2>/dev/null; done
ip netns delete "$0"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def can_make_namespaces():
    probe = ["unshare", "--net", "--mount", "true"]
    tools = shutil.which("ip") and shutil.which("unshare")
    return bool(tools) and not subprocess.run(probe, capture_output=True).returncode


class Node:
    def __init__(self, cluster, number):
        self.cluster, self.address = cluster, f"10.77.0.{number}"
        self.namespace = f"{cluster.name}-{number}"

    def command(self, *command):
        """Names resolve on loopback alone, and only the head sees the cluster's private folder."""
        scratch, private = self.cluster.scratch, self.cluster.private
        steps = [
            ["mount", "--bind", scratch / name, f"/etc/{name}"] for name in ("hosts", "resolv.conf")
        ]
        if self is not self.cluster.head:
            steps.append(["mount", "-t", "tmpfs", "none", private])
        script = " && ".join([*(shlex.join(map(str, step)) for step in steps), 'exec "$@"'])
        return ["ip", "netns", "exec", self.namespace, "sh", "-c", script, "sh", *map(str, command)]

    def run(self, *command, **variables):
        environment = self.cluster.environment | variables
        return subprocess.run(
            self.command(*command), env=environment, capture_output=True, text=True, timeout=500
        )

    def start_ray(self, *flags):
        fixed = "--node-ip-address", self.address, "--object-store-memory", 80 * 2**20
        fixed += "--include-log-monitor", "false"
        done = self.run(*RAY, "start", "--disable-usage-stats", "--num-gpus", 0, *fixed, *flags)
        assert done.returncode == 0, done.stdout + done.stderr

    def processes(self, part_of_command=""):
        found = []
        for pid in ip("netns", "pids", self.namespace).split():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(int(pid))
                if process.pid != os.getpid() and part_of_command in " ".join(process.cmdline()):
                    found.append(process)
        return found

    @property
    def workers(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.name() == "tailrace-worker":
                    found.append(process)
        return found

    def vanish(self):
        """As when the power fails: its peers get no word."""
        ip("-n", self.namespace, "link", "set", "eth0", "down")
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    @contextlib.contextmanager
    def entered(self):
        """This thread's new sockets and threads are then on the node."""
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/run/netns/{self.namespace}") as there,
        ):
            _set_namespace(there)
            try:
                yield
            finally:
                _set_namespace(home)


def _set_namespace(file):
    assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


class Cluster(contextlib.ExitStack):
    def __enter__(self):
        super().__enter__()
        self.name, self.nodes = f"tailrace-{secrets.token_hex(4)}", []
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.private = self.scratch / "private"
        self.private.mkdir()
        (self.scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.scratch / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
        # Without this file, Ray asks the clouds' metadata services where it is, even with usage
        # statistics off. It also reports that they are off, so that report gets a local address.
        (self.scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.environment = inherited | {
            "HOME": str(self.scratch),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "HF_HOME": str(self.private / "hub"),
            "HF_ENDPOINT": "http://10.77.0.1:8080",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ADDRESS": "10.77.0.1:6379",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self.scratch),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        return self

    @property
    def head(self):
        return self.nodes[0]

    @property
    def workers(self):
        return [worker for node in self.nodes for worker in node.workers]

    def add_node(self, cpus):
        node = Node(self, len(self.nodes) + 1)
        ip("netns", "add", node.namespace)
        self.nodes.append(node)
        janitor = ["sh", "-c", _CLEAN_UP, node.namespace]
        self.enter_context(subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True))
        here, head = ("-n", node.namespace), ("-n", self.head.namespace)
        if node is self.head:
            ip(*here, "link", "add", "eth0", "type", "bridge")
            ip(*here, "link", "set", "eth0", "address", "02:00:00:00:00:01")
            flags = "--head", "--include-dashboard", "false", "--no-monitor"
        else:
            port, peer = f"port{len(self.nodes)}", ("name", "eth0", "netns", node.namespace)
            ip(*head, "link", "add", port, "type", "veth", "peer", *peer)
            ip(*head, "link", "set", port, "master", "eth0", "up")
            flags = "--address", self.environment["RAY_ADDRESS"]
        ip(*here, "address", "add", f"{node.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            ip(*here, "link", "set", link, "up")
        assert "default" not in ip(*here, "route")
        node.start_ray("--num-cpus", cpus, *flags)
        return node
