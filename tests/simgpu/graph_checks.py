"""The cache of CUDA graphs with toy calls, which needs the simulated GPU in its own process. See `test_kernels.py`."""

import logging
from unittest import mock

import pytest
import torch

from calotype.memory import graphs
from tests.simgpu import runtime
from tests.simgpu.card import card
from tests.simgpu.streams import RaceError

GPU = torch.device("cuda", 0)


def new_cache():
    cache = graphs.GraphCache(GPU)
    cache.make_room = lambda: True
    return cache


def numbers(first, length=4):
    return torch.arange(first, first + length, dtype=torch.float32, device=GPU)


def replays_of(run):
    card.take_report()
    run()
    return card.take_report()["stages"][0]["replays"]


def assert_always_right(cache, function, expected, calls=4, length=4):
    for first in range(calls):
        x = numbers(first, length)
        assert cache.run("toy", (), function, x).tolist() == expected(x).tolist()


def square(x):
    return x * x


def one_graph_for_each_shape(warnings):
    cache = new_cache()
    assert replays_of(lambda: assert_always_right(cache, square, square)) == 3
    kept = cache.run("toy", (), square, numbers(2))
    assert replays_of(lambda: assert_always_right(cache, square, square, length=5)) == 3
    assert kept.tolist() == [4, 9, 16, 25], "another graph of the pool has spoilt a result"
    assert (len(cache), cache.held_bytes() > 0, warnings) == (2, True, [])
    del kept
    cache.clear()
    assert (cache.held_bytes(), card.allocated) == (0, 0)
    assert_always_right(cache, square, square)

    cache.make_room = lambda: False
    assert replays_of(lambda: assert_always_right(cache, square, square, length=6)) == 0


def a_full_cache_takes_only_shapes_that_last(warnings):
    cache = new_cache()
    for length in range(1, 3 * graphs.MOST_GRAPHS):
        assert_always_right(cache, square, square, calls=1, length=length)
    recorded = card.recordings
    assert replays_of(lambda: assert_always_right(cache, square, square, calls=10, length=200)) == 2
    assert (len(cache), card.recordings, warnings) == (graphs.MOST_GRAPHS, recorded + 1, [])


def a_stale_value_is_caught(warnings):
    def with_a_plain_number(x):
        return x * factors[-1]

    factors = []
    cache = new_cache()
    for factor in range(1, 5):
        factors.append(factor)
        assert cache.run("toy", (), with_a_plain_number, numbers(1, 2)).tolist() == [factor, 2 * factor]
    (warning,) = warnings
    assert warning.startswith("the toy runs without CUDA graphs") and warning.endswith("differs from the eager result")
    assert len(cache) == 0


def a_wait_or_an_upload_is_caught(warnings):
    pinned = torch.ones(4).pin_memory()
    faulty = {
        "waiting for _local_scalar_dense": lambda x: x * x.sum().item(),
        "reading the host's memory": lambda x: x + pinned.to(GPU, non_blocking=True),
    }
    for cause, function in faulty.items():
        cache = new_cache()
        assert_always_right(cache, function, function)
        assert cause in warnings.pop() and not warnings
        torch.cuda.empty_cache()
        assert replays_of(lambda cache=cache: [cache.run("other", (), square, numbers(0)) for _ in range(3)]) == 2


def freed_memory_is_caught(warnings):
    weights = [numbers(1)]
    cache = new_cache()
    for _ in range(2):
        cache.run("toy", (), lambda x: x * weights[0], numbers(0))
    weights[0] = numbers(2)
    with pytest.raises(RaceError, match="has been freed"):
        cache.run("toy", (), lambda x: x * weights[0], numbers(0))


def nan_costs_nobody_the_graph(warnings):
    cache = new_cache()
    for _ in range(2):
        assert cache.run("toy", (), square, numbers(0) * torch.nan).isnan().all()
    assert replays_of(lambda: assert_always_right(cache, square, square)) == 4
    assert not warnings


def a_shortage_is_not_for_good(warnings):
    def greedy(x):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x * x

    cache = new_cache()
    assert_always_right(cache, greedy, square)
    assert warnings == ["for now the toy runs without a CUDA graph, which ran out of memory"]
    assert replays_of(lambda: assert_always_right(cache, square, square, calls=100)) == 2


def all_of_them():
    runtime.install(values=True)
    checks = [
        one_graph_for_each_shape,
        a_full_cache_takes_only_shapes_that_last,
        a_stale_value_is_caught,
        a_wait_or_an_upload_is_caught,
        freed_memory_is_caught,
        nan_costs_nobody_the_graph,
        a_shortage_is_not_for_good,
    ]
    for check in checks:
        warnings = []

        def note(logger, message, *arguments, warnings=warnings):
            warnings.append(message % arguments)

        with mock.patch.object(logging.Logger, "warning", note), torch.inference_mode():
            check(warnings)
