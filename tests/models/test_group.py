"""The ranks' collectives."""

import torch
import torch.distributed as dist

from tailrace.sharding.group import DistributedGroup


def test_a_rank_waits_hours_for_a_slow_load(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")  # so that they are restored
    cpu = torch.device("cpu")
    group = DistributedGroup(0, 1, str(tmp_path / "rendezvous"), cpu, "gloo")
    try:
        assert group.minimum(3) == 3
        assert dist.group.WORLD._get_backend(cpu).options._timeout.total_seconds() > 6 * 3600
    finally:
        dist.destroy_process_group()
