"""Faults in one of two workers: two tensor-parallel ranks, then two replicas."""

import os
import signal

import pytest

import calotype
from tests.support import (
    PATIENCE,
    SMALL,
    STEP_TIMEOUT,
    assert_close,
    assert_serves,
    eventually,
    is_gone,
    media,
    oracle,
    steering,
)

full = pytest.mark.full
FAULTY_RANK = {"encode": 0, "step": 1, "decode": 0}  # only the leader encodes and decodes
VICTIM = {"prompt": "victim", "seed": 1, **SMALL}
NEIGHBOUR = {"prompt": "neighbour", "seed": 2, **SMALL}


class TestTensorParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, qwen):
        with steering.start(qwen, tensor_parallel_size=2, step_timeout=STEP_TIMEOUT) as client:
            yield client

    @pytest.mark.parametrize("stage", ["encode", pytest.param("step", marks=full), "decode"])
    def test_an_exception_fails_the_request_and_names_the_rank(self, engine, qwen, stage):
        restarts = engine.stats()["restarts"]
        steering.arm(stage, "raise", prompt="victim", rank=FAULTY_RANK[stage])
        with pytest.raises(calotype.GenerationError, match=f"on rank {FAULTY_RANK[stage]} .*injected fault"):
            engine.generate(**VICTIM)
        assert_serves(engine, qwen)
        assert engine.stats()["restarts"] == restarts + (stage == "step")  # where the peer is stuck in a collective

    @pytest.mark.parametrize(
        ("stage", "action"),
        [
            pytest.param(stage, action, marks=() if (stage, action) == ("step", "exit") else full)
            for action in ("exit", "hang")
            for stage in FAULTY_RANK
        ],
    )
    def test_an_exit_or_hang_restarts_both_ranks(self, engine, qwen, stage, action):
        workers = engine.stats()["worker_pids"]
        order = steering.arm(stage, action, prompt="victim", rank=FAULTY_RANK[stage], after=int(stage == "step"))
        for job, call in zip(steering.submit_together(engine, [VICTIM, NEIGHBOUR]), (VICTIM, NEIGHBOUR), strict=True):
            assert_close(media(job.result(PATIENCE)), oracle(qwen, **call))
        assert order.strikes == [workers[FAULTY_RANK[stage]]]
        assert all(map(is_gone, workers))
        assert_serves(engine, qwen)

    def test_both_ranks_halve_a_batch_that_fits_neither(self, engine, qwen):
        orders = [steering.arm("step", "run out of memory", rank=rank, min_batch=2, times=None) for rank in (0, 1)]
        for job, call in zip(steering.submit_together(engine, [VICTIM, NEIGHBOUR]), (VICTIM, NEIGHBOUR), strict=True):
            assert_close(media(job.result(PATIENCE)), oracle(qwen, **call))
        assert all(order.strikes for order in orders)

    @full
    def test_a_batch_that_does_not_fit_on_one_rank_runs_again_one_by_one(self, engine, qwen):
        order = steering.arm("step", "run out of memory", rank=1, min_batch=2, times=None)
        for job, call in zip(steering.submit_together(engine, [VICTIM, NEIGHBOUR]), (VICTIM, NEIGHBOUR), strict=True):
            assert_close(media(job.result(PATIENCE)), oracle(qwen, **call))
        assert len(order.strikes) == 1

    @full
    def test_a_request_that_does_not_fit_on_one_rank_runs_again_with_the_least_pool(self, engine, qwen):
        order = steering.arm("step", "run out of memory", prompt="victim", rank=0)
        assert_close(media(engine.generate(**VICTIM)), oracle(qwen, **VICTIM))
        assert (len(order.strikes), engine.stats()["kv_pages_total"]) == (1, 1)


@full
def test_an_engine_starts_although_its_default_size_does_not_fit_one_rank(qwen):
    order = steering.arm("step", "run out of memory", prompt="warm-up", rank=0)
    runner = "tests.support.runner.MeasuringRunner"
    with steering.start(qwen, tensor_parallel_size=2, diffusion_model_runner_cls=runner) as client:
        assert (len(order.strikes), client.stats()["kv_pages_total"]) == (1, 10)
        assert_serves(client, qwen)


@full
def test_the_other_replica_takes_over_and_serves_on_when_one_is_given_up(qwen):
    with steering.start(qwen, data_parallel_size=2, max_restarts=1) as client:
        workers = client.stats()["worker_pids"]
        with steering.hold("load") as restart:
            order = steering.arm("step", "exit", prompt="victim", after=1)
            assert_close(media(client.generate(**VICTIM)), oracle(qwen, **VICTIM))
            lost = workers.index(order.wait())
            assert [call.rank for call in steering.calls("step", prompt="victim")] == [lost] * 2 + [1 - lost] * 3
            os.kill(restart.wait(), signal.SIGKILL)
        eventually(lambda: client.stats()["worker_pids"] == [workers[1 - lost]])
        assert_serves(client, qwen)
        assert client.collective_rpc("ping") == [None if rank == lost else rank for rank in (0, 1)]
        assert client.stats()["restarts"] == 1
