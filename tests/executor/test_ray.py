"""A real Ray cluster of two nodes, on loopback."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from tests.lora.adapter_files import lora_request, write_adapter
from tests.support import all_logits, generate_one, greedy, has_ended, random_ids, wait_until
from treadle import ConfigError, EngineStateError, SamplingParams

LOOPBACK = "127.0.0.1"
PROMPT = "a prompt that is longer than a block"


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        import ray
        from ray.cluster_utils import Cluster

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        # Even with the dashboard and usage reporting off, its process asks the clouds' metadata services where it is.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
        node = {"node_ip_address": LOOPBACK, "num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}}
        before, cluster = set(psutil.Process().children()), Cluster()
        try:
            cluster.add_node(**node, include_dashboard=False, no_monitor=True)
            cluster.add_node(**node)
            ray.init(cluster.address, _node_ip_address=LOOPBACK, log_to_driver=False)
            yield ray
        finally:
            roots = set(psutil.Process().children()) - before
            started = [each for root in roots for each in (root, *root.children(recursive=True))]
            ray.shutdown()
            cluster.shutdown()
        wait_until(lambda: all(map(has_ended, started)))


def workers_of(llm, ray):
    """Each worker's node and process."""
    places = llm.llm_engine.infer_engine._ranks.call(lambda _: (ray.get_runtime_context().get_node_id(), os.getpid()))
    return [node for node, _ in places], [psutil.Process(pid) for _, pid in places]


def port_that_ray_will_not_take():
    """Ray's workers use the ports from 10002 to 19999, and its connections those that the system hands out."""
    for port in range(20000, 21000):
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise AssertionError("no port is free")


def test_stages_on_two_nodes_give_the_same_bits(ray, tiny):
    params = SamplingParams(n=2, seed=3, logprobs=1)
    with tiny(quantization="q8", pipeline_parallel_size=2, distributed_executor_backend="ray") as llm:
        assert (
            generate_one(llm, PROMPT, params).outputs == generate_one(tiny(quantization="q8"), PROMPT, params).outputs
        )
        assert (
            llm.llm_engine.infer_engine.fingerprint() == tiny(quantization="q8").llm_engine.infer_engine.fingerprint()
        )
        nodes, processes = workers_of(llm, ray)
    assert len(set(nodes)) == 2
    wait_until(lambda: all(map(has_ended, processes)))


def test_torch_ranks_on_two_nodes_and_the_death_of_one(ray, tiny):
    llm = tiny(
        backend="torch", dtype="float32", tensor_parallel_size=2, distributed_executor_backend="ray", num_threads=1
    )
    logits = [all_logits(each.llm_engine.infer_engine, random_ids(50)) for each in (llm, tiny(dtype="float32"))]
    np.testing.assert_allclose(*logits, atol=1e-4, rtol=0)

    _, processes = workers_of(llm, ray)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(generate_one, llm, PROMPT, greedy(900, ignore_eos=True))
        wait_until(lambda: llm.llm_engine.stats.num_steps > 3)
        processes[1].kill()
        with pytest.raises(EngineStateError, match="rank 1 died"):
            answer.result(timeout=15)
    wait_until(lambda: all(map(has_ended, processes)))


def test_a_cluster_that_is_too_small_is_named(ray, tiny, monkeypatch):
    monkeypatch.setattr("treadle.executor.ranks.ray._PLACEMENT_SECONDS", 1)
    with pytest.raises(ConfigError, match="2 free GPUs"):
        tiny(device="cuda", tensor_parallel_size=2, distributed_executor_backend="ray")


def test_replicas_behind_ray_serve(ray, tiny, tiny_folder, tmp_path):
    from ray import serve

    from treadle.ray_serve import build

    with pytest.raises(ConfigError, match="block_size='many'"):
        build({"model": "any", "block_size": "many"})
    with pytest.raises(ConfigError, match="needs num_replicas=1"):
        build({"model": "any", "num_replicas": "2", "allow_runtime_lora_updating": "true"})
    port = port_that_ray_will_not_take()
    arguments = {"model": str(tiny_folder), "num_replicas": "2", "api_key": "123", "enable_prefix_caching": "False"}
    arguments["lora_modules"] = f"warp={write_adapter(tmp_path, tiny_folder, spread=0.3)}"
    llm, loras = tiny(quantization="q8", enable_lora=True), [None, lora_request(tmp_path)]
    expected, adapted = (each.outputs[0].text for each in llm.generate([PROMPT] * 2, greedy(20), lora_request=loras))
    with contextlib.ExitStack() as stack:
        serve.start(proxy_location="HeadOnly", http_options={"host": LOOPBACK, "port": port})
        stack.callback(serve.shutdown)
        serve.run(build(arguments | {"quantization": "q8", "served_model_name": "tiny", "max_reply_bytes": "1000000"}))
        client = stack.enter_context(
            openai.OpenAI(base_url=f"http://{LOOPBACK}:{port}/v1", api_key="123", max_retries=0)
        )

        def ask(stream, model="tiny"):
            reply = client.completions.create(model=model, prompt=PROMPT, temperature=0, max_tokens=20, stream=stream)
            return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))

        with ThreadPoolExecutor(8) as clients:
            assert set(clients.map(ask, [False, True] * 8)) == {expected}
            assert set(clients.map(ask, [False] * 8, ["warp"] * 8)) == {adapted} != {expected}
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        assert serve.status().applications["default"].deployments["treadle"].replica_states == {"RUNNING": 2}
