"""One model on two nodes. The tests share a cluster, and the last ones take it apart."""

import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

from tests.deploy.cluster import Cluster
from tests.deploy.features import with_images_and_adapter
from tests.retrieval.checkpoints import save_model
from tests.support.hub import Hub
from tests.support.server import TAILRACE, Server, read_events, suspended, wait_until
from tests.support.variants import edit_tensors
from tests.test_command import assert_one_sentence

FLAGS = "--tensor-parallel-size", 2
TOKENS = 40
BODIES = [
    {"prompt": f"Stream {seed} " * 4, "seed": seed, "max_tokens": TOKENS, "ignore_eos": True}
    for seed in range(6)
]


def follow_all(server, workers=(), meanwhile=None):
    """Each stream's tokens and logprobs. `meanwhile` runs while `workers` hold all in midstream."""

    def begin(body):
        asked = body | {"stream": True, "logprobs": 0, "return_token_ids": True}
        return streams.enter_context(server.http.stream("POST", "/v1/completions", json=asked))

    def follow(response):
        *events, done = read_events(response)
        assert done == "[DONE]"
        parts = [event["choices"][0] for event in events]
        return [
            pair
            for part in parts
            for pair in zip(part["token_ids"], part["logprobs"]["token_logprobs"], strict=True)
        ]

    with ExitStack() as streams:
        with suspended(*workers):
            responses = list(map(begin, BODIES))
            if meanwhile:
                server.advance(workers, tokens=5 * len(BODIES))
                meanwhile()
        return list(map(follow, responses))


@pytest.fixture(scope="module")
def on_local_ranks(namespaces, ray_model):
    with Server(ray_model, *FLAGS, "--lora-modules", f"tuned={ray_model}/tuned") as local:
        return follow_all(local), with_images_and_adapter(local.http)


@pytest.fixture(scope="module")
def expected(on_local_ranks):
    outputs, _ = on_local_ranks
    assert [len(output) for output in outputs] == [TOKENS] * len(BODIES)
    return outputs


@pytest.fixture(scope="module")
def cluster(namespaces, expected):
    with Cluster() as cluster:
        cluster.environment |= {  # to notice a lost node sooner than by default
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_timeout_ms": "2500",
            "RAY_health_check_failure_threshold": "3",
        }
        cluster.add_node(cpus=1)
        cluster.add_node(cpus=1)
        with cluster.head.entered():
            yield cluster


@pytest.fixture(scope="module")
def hub(cluster, ray_model):
    """Serves the tiny model under any name."""
    with Hub((cluster.head.address, 8080)) as hub:
        hub.push({file.name: file.read_bytes() for file in ray_model.glob("*.*")})
        yield hub


def serve_on(cluster, model, **variables):
    arguments = "serve", model, "--port", 0, "--distributed-executor-backend", "ray", *FLAGS
    return cluster.head.run(*TAILRACE, *arguments, **variables)


def test_a_cluster_that_is_not_there_or_refuses(cluster, ray_model):
    done = serve_on(cluster, ray_model, RAY_ADDRESS=f"{cluster.head.address}:9")
    assert_one_sentence(done, "Cannot join a Ray cluster")
    assert_one_sentence(serve_on(cluster, ray_model, RAY_AUTH_TOKEN="wrong"), "RAY_AUTH_TOKEN")


def test_a_folder_that_one_node_lacks(cluster, ray_model):
    folder = shutil.copytree(ray_model, cluster.private / "model")
    assert_one_sentence(serve_on(cluster, folder), f"On the node {cluster.nodes[1].address}")


def test_a_node_with_other_weights(cluster, ray_model):
    folder = shutil.copytree(ray_model, cluster.private / "stale")
    raylet = cluster.nodes[1].processes("raylet")[0]
    theirs = shutil.copytree(folder, Path(f"/proc/{raylet.pid}/root{folder}"))
    edit_tensors(theirs, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    done = serve_on(cluster, folder)
    assert done.returncode == 1
    assert f"{cluster.nodes[1].address}, {folder}/model.safetensors differs" in done.stderr


def test_the_python_class(cluster, ray_model, expected):
    script = f"""
import atexit, sys, weakref
weakref.finalize(sys, int)  # finalizers now run after Ray's own hook, as in most programs
import ray
from tailrace import LLM

@atexit.register
def just_before_ray_leaves():
    states = {{group["state"] for group in ray.util.placement_group_table().values()}}
    print("Places:", *states, file=sys.stderr)

model = {str(ray_model)!r}
llm = LLM(model, executor="ray", tensor_parallel_size=2, speculate=model)
print(llm.generate({BODIES[0]["prompt"]!r}, seed=0, max_tokens=20, ignore_eos=True)[0].token_ids)
"""
    done = cluster.head.run(sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "Places: REMOVED\n" in done.stderr
    assert json.loads(done.stdout) == [token for token, _ in expected[0][:20]]
    wait_until(lambda: not cluster.workers)


def test_embeddings_and_a_program_that_shuts_ray_down_under_its_model(cluster, tmp_path):
    encoder = transformers.AutoModel.from_pretrained(save_model(tmp_path, "bert"))
    wanted = encoder(torch.tensor([[5, 6, 7]])).last_hidden_state[0].mean(0).tolist()
    script = f"""
import ray, tailrace
with tailrace.LLM({str(tmp_path)!r}, executor="ray") as llm:
    print(llm.embed([5, 6, 7])[0].tolist())
    ray.shutdown()
    try:
        while True:  # the rank may outlast Ray for a moment
            llm.embed("a")
    except tailrace.TailraceError as error:
        print(error, ray.is_initialized())
"""
    done = cluster.head.run(sys.executable, "-c", script)
    assert "Traceback" not in done.stderr, done.stderr
    assert json.loads(done.stdout.splitlines()[0]) == pytest.approx(wanted, abs=1e-5)
    assert done.stdout.endswith("close the model first. False\n")
    wait_until(lambda: not cluster.workers)


@pytest.fixture(scope="module")
def server(cluster, hub, ray_model):
    options = {"command": cluster.head.command(*TAILRACE), "env": cluster.environment}
    flags = "--executor", "ray", "--lora-modules", f"tuned={ray_model}/tuned"
    with Server("some/tiny", *flags, *FLAGS, **options) as server:
        yield server


def test_two_nodes_give_what_two_local_ranks_do(cluster, server, expected):
    assert [len(node.workers) for node in cluster.nodes] == [1, 1]
    assert follow_all(server) == expected
    with open(f"/proc/{server.process.pid}/maps") as maps:
        assert "libtorch" not in maps.read()


def test_images_and_adapters_reach_every_node(server, on_local_ranks):
    assert with_images_and_adapter(server.http) == on_local_ranks[1]


def test_each_node_fetches_the_same_commit(cluster, server, hub):
    (commit,) = hub.commits
    path = f"/some/tiny/resolve/{commit}/model.safetensors"
    assert (cluster.nodes[1].address, path) in hub.requests


def test_ranks_listen_on_their_nodes_address_alone(cluster, server):
    for node in cluster.nodes:
        (worker,) = node.workers
        with node.entered():
            listening = [c.laddr for c in worker.net_connections() if c.status == "LISTEN"]
        assert {address.ip for address in listening} == {node.address}


def test_a_killed_rank_is_replaced(cluster, server, expected):
    (victim,) = cluster.nodes[1].workers
    assert follow_all(server, cluster.workers, victim.kill) == expected
    assert server.metric("worker_restarts_total") == 1
    assert f"; {len(BODIES)} sequences will go on" in server.log
    assert [len(node.workers) for node in cluster.nodes] == [1, 1]


def test_a_lost_node_is_replaced(cluster, server, expected):
    lost, spare = cluster.nodes[1], cluster.add_node(cpus=1)
    restarts = server.metric("worker_restarts_total")
    assert follow_all(server, cluster.workers, lost.vanish) == expected
    assert server.metric("worker_restarts_total") == restarts + 1
    assert len(spare.workers) == 1


def test_sigterm_leaves_nothing_on_the_cluster(cluster, server):
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert not cluster.workers
    wait_until(lambda: not any(node.processes("ray::RankHost") for node in cluster.nodes))
