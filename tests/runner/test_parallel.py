"""Parallel layouts on CPU ranks: the same code that GPUs run, over gloo."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import calotype
from tests.support import (
    SMALL,
    assert_all_match,
    assert_close,
    assert_idle,
    assert_matches,
    checkpoint,
    eventually,
    load_stock,
    oracle,
    picture,
)
from tests.support.loras import make_lora
from tests.support.runners import WATCHED

TWELVE_HEADS = {"num_attention_heads": 12, "attention_head_dim": 16, "axes_dims_rope": [4, 6, 6], "num_layers": 2}
EDIT = {"height": 32, "width": 96, "output_resolution": 160, "num_inference_steps": 3}
LAYOUTS = {
    "tensor 2": {"tensor_parallel_size": 2},
    "sequence 3": {"sequence_parallel_size": 3},
    "guidance 2": {"cfg_parallel_size": 2},
    "sequence 2": {"sequence_parallel_size": 2, "step_execution": False},
    "tensor 2 x sequence 2": {"tensor_parallel_size": 2, "sequence_parallel_size": 2},
    "data 2 x guidance 2": {"data_parallel_size": 2, "cfg_parallel_size": 2},
}
SAMPLED = ("tensor 2", "sequence 3", "guidance 2")


@pytest.fixture(scope="module")
def model():
    return checkpoint(**TWELVE_HEADS)


def start(model, **options):
    return calotype.Client(model, device="cpu", diffusion_model_runner_cls=WATCHED, **options)


def logs(client, kind):
    return [[entry[1:] for entry in log if entry[0] == kind] for log in client.collective_rpc("peek_log")]


def check_pictures(client, model):
    guided = EDIT | {"image": [picture(1), picture(2)], "true_cfg_scale": 3, "seed": 1}
    calls = [
        guided | {"prompt": "day", "negative_prompt": "night"},
        {"prompt": "seven!!", "seed": 2, "height": 32, "width": 32, "num_inference_steps": 4},
        {
            "prompt": "outputs",
            "seed": 3,
            "height": 96,
            "width": 160,
            "num_inference_steps": 2,
            "num_images_per_prompt": 2,
        },
    ]
    assert_all_match(client, model, calls)
    hits = client.stats()["prefix_hit_tokens"]
    assert_all_match(client, model, [guided | {"prompt": "night", "negative_prompt": "day"}])
    assert client.stats()["prefix_hit_tokens"] > hits
    # An empty prompt leaves 24 tokens of template: with this one and 4 of target, the forward has 31.
    assert_matches(client, model, "four", height=32, width=32, num_inference_steps=2)


def assert_listens_on_loopback_only(stats):
    for pid in (stats["engine_pid"], *stats["worker_pids"]):
        assert {c.laddr.ip for c in psutil.Process(pid).net_connections("inet")} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[] if name in SAMPLED else pytest.mark.full) for name in LAYOUTS]
)
def test_layout(model, layout, tmp_path):
    options = LAYOUTS[layout]
    with start(model, profile_dir=tmp_path, **options) as client:
        config = client.info.config
        ranks = list(range(config.world_size))
        assert client.collective_rpc("ping") == ranks
        assert client.collective_rpc("ping", unique_reply_rank=ranks[-1]) == ranks[-1]
        assert_listens_on_loopback_only(client.stats())

        client.profile(profile_prefix="all")
        check_pictures(client, model)
        client.profile(is_start=False)
        assert all(json.loads((tmp_path / f"all_rank{rank}.json").read_text())["traceEvents"] for rank in ranks)
        leaders = [rank for rank, log in enumerate(logs(client, "encode")) if log]
        assert leaders == ranks[:: config.replica_size]

        lora = make_lora(model, tmp_path / "lora.safetensors")
        adapted = load_stock(model)
        adapted.load_lora_weights(lora)
        result = client.generate("styled", seed=0, lora=lora, **SMALL)
        assert_close(result.images, oracle(adapted, "styled", seed=0, **SMALL))

        whole = sum(p.nbytes for p in load_stock(model).transformer.transformer_blocks.parameters())
        for held in client.collective_rpc("weight_bytes"):
            assert held["blocks"] <= (0.55 if config.tensor_parallel_size == 2 else 1) * whole

        for stage in ("encode", "forward", "decode"):
            client.collective_rpc("fail", args=(f"bad {stage}", stage))
            with pytest.raises(calotype.GenerationError, match=f"{stage} was told to fail"):
                client.generate(f"bad {stage}", **SMALL)
        assert client.stats()["restarts"] == 0
        if layout in ("guidance 2", "sequence 2"):
            client.collective_rpc("fail", args=("one rank", "forward", 1))
            with pytest.raises(calotype.GenerationError, match="on rank 1"):
                client.generate("one rank", true_cfg_scale=2, negative_prompt="", **SMALL)
        assert_matches(client, model, "afterwards", **SMALL)
        assert_idle(client)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 5}, r"5 x 1, which does not divide the model's 12 heads; these do: .*2 x 2.*4 x 1"),
        ({"tensor_parallel_size": 4, "sequence_parallel_size": 2}, "2 x 3"),
        ({"cfg_parallel_size": 3}, "1 or 2"),
        ({"device": "cuda:63", "data_parallel_size": 2}, r"needs 2 GPU\(s\) from cuda:63"),
    ],
)
def test_an_impossible_layout_is_refused_before_weights_load(model, options, message):
    phases = []
    with pytest.raises(calotype.InvalidRequestError, match=message):
        calotype.Client(model, on_phase=phases.append, **options)
    assert not any(phase.startswith("loading") for phase in phases)


@pytest.mark.full
def test_four_engines_started_at_once_do_not_collide(model):
    layouts = [{"sequence_parallel_size": 2}, {"cfg_parallel_size": 2}, {}, {}]
    with ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(client) for client in pool.map(lambda o: start(model, **o), layouts)]
        for seed, client in enumerate(clients):
            assert_matches(client, model, "a fox", seed=seed, **SMALL)
            assert_listens_on_loopback_only(client.stats())


class TestReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, model):
        with start(model, data_parallel_size=2, kv_transfer_timeout=3, max_num_seqs=1) as client:
            yield client

    @pytest.fixture
    def client(self, pair):
        yield pair
        for stage in ("forward", "read_pages"):
            pair.collective_rpc("delay", args=(stage, 0))
        assert_idle(pair)

    def busy_holder(self, client, seed):
        """An edit whose prefix one replica holds, and a job that keeps that replica busy."""
        call = EDIT | {"prompt": f"edit {seed}", "image": [picture(seed), picture(seed + 1)], "output_type": "np"}
        client.collective_rpc("take_log")
        client.generate(**call)
        (holder,) = [rank for rank, log in enumerate(logs(client, "forward")) if log]
        client.collective_rpc("delay", args=("forward", 0.2, holder))
        busy = client.submit(**call | {"num_inference_steps": 1000})
        next(iter(busy))
        assert not logs(client, "forward")[1 - holder], "an idle replica that holds the prefix is the best choice"
        client.collective_rpc("take_log")
        return call | {"seed": 5}, holder, busy

    def test_replicas_match_and_step_at_their_own_pace(self, client, model):
        check_pictures(client, model)
        client.collective_rpc("delay", args=("forward", 5, 0))
        slow = client.submit("slow", **SMALL | {"num_inference_steps": 1000})
        for seed in range(3):
            assert_matches(client, model, "quick", seed=seed, **SMALL)
        assert not slow.done()
        slow.abort()

    def test_a_transferred_prefix_runs_no_prefill(self, client, model):
        call, holder, busy = self.busy_holder(client, 10)
        before = client.stats()["kv_pages_received"]
        assert_matches(client, model, **call)
        assert client.stats()["kv_pages_received"] - before == 4
        assert logs(client, "encode")[1 - holder] == [["edit 10", ["latents"]]]
        assert logs(client, "forward")[1 - holder][0][1][0] > 240
        busy.abort()

    def test_a_pool_that_was_replaced_is_copied_from_as_before(self, client, model):
        client.collective_rpc("starve", args=("giant",))
        client.collective_rpc("delay", args=("forward", 0.2))  # so that each replica gets one
        assert_all_match(client, model, [SMALL | {"prompt": "giant", "seed": seed} for seed in range(2)])
        assert client.stats()["kv_pages_total"] == 2
        client.collective_rpc("delay", args=("forward", 0))
        call, _, busy = self.busy_holder(client, 60)
        before = client.stats()["kv_pages_received"]
        assert_matches(client, model, **call)
        assert client.stats()["kv_pages_received"] - before == 4
        busy.abort()

    def test_the_next_request_is_fetched_while_another_runs(self, client, model):
        call, holder, busy = self.busy_holder(client, 20)
        client.collective_rpc("delay", args=("forward", 0.2, 1 - holder))
        first = client.submit("first", priority=1, **SMALL | {"num_inference_steps": 10})
        assert_matches(client, model, **call)
        first.result()
        order = [entry[:2] for entry in client.collective_rpc("take_log")[1 - holder]]
        assert order[order.index(["read_pages", 4]) + 1] == ["forward", ["first"]]
        busy.abort()

    def test_a_slow_sender_means_computing_the_prefix(self, client, model):
        call, holder, busy = self.busy_holder(client, 30)
        client.collective_rpc("delay", args=("read_pages", 600))
        assert_matches(client, model, **call)
        assert logs(client, "forward")[1 - holder][0][1] == [0]
        busy.abort()

    def test_an_abort_in_mid_transfer_leaves_no_page_held(self, client, model):
        call, holder, busy = self.busy_holder(client, 40)
        client.collective_rpc("delay", args=("read_pages", 600))
        client.collective_rpc("delay", args=("forward", 0.2))
        first = client.submit("first", priority=1, **SMALL | {"num_inference_steps": 100})
        fetching = client.submit(**call)
        eventually(lambda: logs(client, "read_pages")[1 - holder])
        for job in (fetching, first, busy):
            job.abort()
        with pytest.raises(calotype.DiffusionRequestAbortedError):
            fetching.result()

    def test_a_killed_sender_means_computing_the_prefix(self, client, model):
        call, holder, busy = self.busy_holder(client, 50)
        client.collective_rpc("delay", args=("read_pages", 2))
        before = client.stats()
        job = client.submit(**call)
        eventually(lambda: client.stats()["running"] == 2)
        os.kill(before["worker_pids"][holder], signal.SIGKILL)
        busy.abort()
        assert_close(job.result(120).images, oracle(model, **call))
        after = client.stats()
        assert (after["kv_pages_received"], after["restarts"]) == (before["kv_pages_received"], before["restarts"] + 1)
