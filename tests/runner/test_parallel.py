"""Parallel layouts on CPU ranks: the same code that GPUs run, over gloo."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import calotype
from tests.support import (
    LONG,
    PATIENCE,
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
    steering,
)
from tests.support.loras import make_lora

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
SAMPLED = ("tensor 2", "guidance 2")  # the families' suite has a sequence layout


@pytest.fixture(scope="module")
def model():
    return checkpoint(**TWELVE_HEADS)


def ranks_that_reached(stage):
    return sorted({call.rank for call in steering.calls(stage)})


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
    with steering.start(model, **options) as client:
        config = client.info.config
        ranks = list(range(config.world_size))
        assert client.collective_rpc("ping") == ranks
        assert client.collective_rpc("ping", unique_reply_rank=ranks[-1]) == ranks[-1]
        assert_listens_on_loopback_only(client.stats())

        client.profile(profile_prefix="all")
        check_pictures(client, model)
        client.profile(is_start=False)
        traces = [steering.folder() / f"all_rank{rank}.json" for rank in ranks]
        assert all(json.loads(trace.read_text())["traceEvents"] for trace in traces)
        assert ranks_that_reached("encode") == ranks[:: config.replica_size]

        lora = make_lora(model, tmp_path / "lora.safetensors")
        adapted = load_stock(model)
        adapted.load_lora_weights(lora)
        result = client.generate("styled", seed=0, lora=lora, **SMALL)
        assert_close(result.images, oracle(adapted, "styled", seed=0, **SMALL))

        whole = sum(p.nbytes for p in load_stock(model).transformer.transformer_blocks.parameters())
        for held in client.collective_rpc("weight_bytes"):
            assert held["blocks"] <= (0.55 if config.tensor_parallel_size == 2 else 1) * whole

        for stage in ("encode", "step", "decode"):
            steering.arm(stage, "raise", prompt=f"bad {stage}", times=None)
            with pytest.raises(calotype.GenerationError, match=f"injected fault in {stage}"):
                client.generate(f"bad {stage}", **SMALL)
        assert client.stats()["restarts"] == 0
        if layout in ("guidance 2", "sequence 2"):
            steering.arm("step", "raise", prompt="one rank", rank=1, times=None)
            with pytest.raises(calotype.GenerationError, match="on rank 1"):
                client.generate("one rank", true_cfg_scale=2, negative_prompt="", **SMALL)
        assert_matches(client, model, "afterwards", **SMALL)
        assert_idle(client)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 7, "sequence_parallel_size": 2}, "7 x 2, and the model has only 12 K/V heads"),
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
        clients = [stack.enter_context(client) for client in pool.map(lambda o: steering.start(model, **o), layouts)]
        for seed, client in enumerate(clients):
            assert_matches(client, model, "a fox", seed=seed, **SMALL)
            assert_listens_on_loopback_only(client.stats())


@contextlib.contextmanager
def busy_holder(client, seed):
    """Gives an edit and the replica that holds its prefix. Another job occupies that replica until the block ends.

    Each test needs a seed of its own, or the other replica may hold the prefix too.
    """
    call = EDIT | {"prompt": f"edit {seed}", "image": [picture(seed), picture(seed + 1)], "output_type": "np"}
    steering.clear_log()
    client.generate(**call)
    (holder,) = ranks_that_reached("step")
    with steering.hold("step", prompt=call["prompt"], after=1) as gate:
        busy = client.submit(**call | {"num_inference_steps": 1000})
        gate.wait()
        assert ranks_that_reached("step") == [holder], "an idle replica that holds the prefix is the best choice"
        steering.clear_log()
        yield call | {"seed": 5}, holder
        steering.abort(client, busy)


@contextlib.contextmanager
def fetching_behind_another(client, call, receiver):
    """Gives a job that is held halfway, and the job of `call`, which waits behind it and has begun to copy pages."""
    with steering.hold("step", prompt="first", after=5) as halfway:
        with steering.hold("step", prompt="first") as first_step:
            first = client.submit("first", priority=1, **SMALL | {"num_inference_steps": 10})
            first_step.wait()
            fetching = client.submit(**call)
        halfway.wait()
        eventually(lambda: steering.calls("read_pages", rank=receiver))
        yield first, fetching


@pytest.mark.full
def test_a_replica_that_is_lost_while_the_other_wakes_comes_back_awake_and_has_failed_once(model):
    with steering.start(model, data_parallel_size=2, max_restarts=1) as client:
        first, second = client.stats()["worker_pids"]
        client.sleep()
        steering.reset()
        os.kill(second, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as thread:
            waking = thread.submit(client.wake_up)
            eventually(lambda: steering.calls("woken", rank=0))
            time.sleep(0.5)  # for its answer to arrive
            os.kill(first, signal.SIGKILL)
            eventually(lambda: steering.calls("load", rank=0), PATIENCE)
            os.kill(second, signal.SIGCONT)
        waking.result()
        assert client.collective_rpc("has_pool") == [True, True]


class TestReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, model):
        with steering.start(model, data_parallel_size=2, kv_transfer_timeout=3, max_num_seqs=1) as client:
            yield client

    @pytest.fixture
    def client(self, pair):
        yield pair
        pair.collective_rpc("ping")  # waits for a replica that is restarting
        assert_idle(pair)

    def test_replicas_match_and_step_at_their_own_pace(self, client, model):
        check_pictures(client, model)
        with steering.hold("step", prompt="slow") as gate:
            slow = client.submit("slow", **LONG)
            gate.wait()
            for seed in range(3):
                assert_matches(client, model, "quick", seed=seed, **SMALL)
            assert not slow.done()
            slow.abort()

    def test_a_request_that_follows_at_once_stays_with_its_prefix(self, client):
        call = EDIT | {"prompt": "again", "image": picture(70)}
        client.collective_rpc("ping")  # so that the gate catches nothing of an earlier request
        with steering.hold("free_pages") as gate:
            client.generate(**call)
            gate.wait()
            (holder,) = ranks_that_reached("step")
            second = client.submit(**call)
            eventually(lambda: second.done() or any(map(client.stats().get, ("running", "waiting"))))
            client.stats()  # by now the engine has had its chance to move it
        second.result(PATIENCE)
        assert ranks_that_reached("step") == [holder]

    def test_an_idle_replica_takes_over_a_waiting_request(self, client, model):
        with steering.hold("step", prompt="stuck") as stuck_gate:
            stuck = client.submit("stuck", **SMALL)
            stuck_gate.wait()
            with steering.hold("step", prompt="long") as long_gate:
                long = client.submit("long", **LONG)
                long_gate.wait()
                waiting = client.submit("waiting", seed=1, **SMALL)  # behind the shorter job
                eventually(lambda: client.stats()["waiting"])
                steering.abort(client, long)
            assert_close(waiting.result(PATIENCE).images, oracle(model, "waiting", seed=1, **SMALL))
            assert not stuck.done()

    def test_a_transferred_prefix_runs_no_prefill(self, client, model):
        with busy_holder(client, 10) as (call, holder):
            before = client.stats()["kv_pages_received"]
            assert_matches(client, model, **call)
            assert client.stats()["kv_pages_received"] - before == 4
            assert steering.encodings(rank=1 - holder) == [("edit 10", ["latents"])]
            assert steering.calls("step", rank=1 - holder)[0].stored[0] > 240

    def test_a_pool_that_was_replaced_is_copied_from_as_before(self, client, model):
        giants = [SMALL | {"prompt": f"giant {seed}", "seed": seed} for seed in range(2)]
        for giant in giants:  # a step has two tries beside the usual pool
            steering.arm("step", "run out of memory", prompt=giant["prompt"], times=2)
        with steering.hold("step", prompt="giant 0", after=2) as gate:  # so that each replica gets one
            job = client.submit(**giants[0])
            gate.wait()
            assert_matches(client, model, **giants[1])
        assert_close(job.result(PATIENCE).images, oracle(model, **giants[0]))
        assert client.stats()["kv_pages_total"] == 2
        with busy_holder(client, 60) as (call, _):
            before = client.stats()["kv_pages_received"]
            assert_matches(client, model, **call)
            assert client.stats()["kv_pages_received"] - before == 4

    def test_the_next_request_is_fetched_while_another_runs(self, client, model):
        with busy_holder(client, 20) as (call, holder):
            with fetching_behind_another(client, call, 1 - holder) as (first, fetching):
                assert not first.done()
            assert_close(fetching.result(PATIENCE).images, oracle(model, **call))
            first.result()
            log = steering.calls("encode", "step", "read_pages", rank=1 - holder)
        copy = [(entry.stage, entry.pages) for entry in log].index(("read_pages", 4))
        assert (log[copy + 1].stage, log[copy + 1].prompts) == ("step", ["first"])

    def test_a_slow_sender_means_computing_the_prefix(self, client, model):
        with busy_holder(client, 30) as (call, holder), steering.hold("read_pages"):
            assert_matches(client, model, **call)
            assert steering.calls("step", rank=1 - holder)[0].stored == [0]

    def test_a_hung_receiver_loses_its_loan_and_uses_no_page_that_it_reads_late(self, client, model):
        before = client.stats()
        with busy_holder(client, 80) as (call, holder):
            receiver = before["worker_pids"][1 - holder]
            pages = client.stats()["kv_pages_in_use"]
            os.kill(receiver, signal.SIGSTOP)
            job = client.submit(**call)
            eventually(lambda: client.stats()["kv_pages_in_use"] == 2 * pages)
        try:
            eventually(lambda: client.stats()["kv_pages_in_use"] == pages)  # the receiver's own
        finally:
            os.kill(receiver, signal.SIGCONT)
        assert_close(job.result(PATIENCE).images, oracle(model, **call))
        assert steering.calls("step", rank=1 - holder)[0].stored == [0]
        after = client.stats()
        assert (after["kv_pages_received"], after["restarts"]) == (before["kv_pages_received"], before["restarts"])

    @pytest.mark.full
    def test_a_new_replica_hears_nothing_of_its_predecessors_loads(self, client, model):
        before = client.stats()
        with busy_holder(client, 90) as (call, holder), steering.hold("step", prompt="urgent") as gate:
            copied = client.submit(**call | {"num_inference_steps": 1000})
            next(iter(copied))
            urgent = client.submit("urgent", priority=9, **LONG)
            assert gate.wait() == before["worker_pids"][1 - holder]
            steering.abort(client, copied)  # its loads are to be retired in the next step, which never comes
            os.kill(gate.wait(), signal.SIGKILL)
            steering.abort(client, urgent)
        eventually(lambda: client.stats()["restarts"] > before["restarts"])
        client.collective_rpc("ping")
        check_pictures(client, model)
        assert client.stats()["restarts"] == before["restarts"] + 1

    def test_an_abort_in_mid_transfer_leaves_no_page_held(self, client, model):
        with steering.hold("read_pages"):
            with (
                busy_holder(client, 40) as (call, holder),
                fetching_behind_another(client, call, 1 - holder) as (first, fetching),
            ):
                steering.abort(client, fetching, first)
            with pytest.raises(calotype.DiffusionRequestAbortedError):
                fetching.result()
            assert_idle(client)

    @pytest.mark.full
    def test_a_killed_sender_means_computing_the_prefix(self, client, model):
        with steering.hold("read_pages") as gate:
            with busy_holder(client, 50) as (call, holder):
                before = client.stats()
                sender = before["worker_pids"][holder]
                job = client.submit(**call)
                gate.wait()
                os.kill(sender, signal.SIGKILL)
            eventually(lambda: sender not in client.stats()["worker_pids"])
        assert_close(job.result(120).images, oracle(model, **call))
        after = client.stats()
        assert (after["kv_pages_received"], after["restarts"]) == (before["kv_pages_received"], before["restarts"] + 1)
