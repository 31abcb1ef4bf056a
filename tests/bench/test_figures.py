"""Spreads, verdicts and the share of the matrix-rate limit."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from calotype.bench import arithmetic, harness, noise, report
from calotype.bench.contenders import Run
from calotype.bench.limit import Limit, Units
from calotype.bench.workloads import Flops, Overrides, Workloads


@pytest.mark.parametrize(
    ("theirs", "ours", "verdict"),
    [
        ([1.2, 2.4, 1.8], [1.0, 2.0, 1.5], "faster"),  # a drift that both share is no noise
        ([1.0, 2.0, 1.5], [1.2, 2.4, 1.8], "slower"),
        ([1.3, 0.9, 1.2, 1.25, 0.95], [1.0] * 5, "level"),
        ([1.2, 1.1], [1.0] * 2, "level"),  # two wins are too few at this spread
        ([1.2, 1.1, 1.2, 1.1], [1.0] * 4, "faster"),
        ([1.01] * 5, [1.0] * 5, "level"),
        ([0.99] * 5, [1.0] * 5, "level"),
        ([9.0], [1.0], None),
    ],
)
def test_verdicts(theirs, ours, verdict):
    assert noise.compare(theirs, ours)["verdict"] == verdict


@pytest.mark.parametrize("repeats", [2, 3, 5, 9])
def test_noise_alone_gets_a_verdict_one_time_in_twenty(repeats):
    times = np.random.default_rng(0).lognormal(sigma=0.5, size=(2000, 2, repeats)).tolist()
    assert 0.03 < np.mean([noise.compare(*pair)["verdict"] != "level" for pair in times]) < 0.065


class Timed:
    def __init__(self, *seconds):
        self._seconds = iter([9.0, *seconds])  # the first warms up

    def serve(self, requests):
        return Run([next(self._seconds)], [np.zeros(1)])

    def stats(self):
        return {"prefix_hit_tokens": 0}


def test_the_report_has_spreads_gains_and_shares():
    contenders = {
        "calotype": Timed(2.0, 2.5, 2.2),
        "calotype-fp8": Timed(1.0, 1.25, 1.1),
        "diffusers": Timed(4.0, 2.0, 2.2),
    }
    units = dict.fromkeys(contenders, Units("bfloat16", "bfloat16")) | {"calotype-fp8": Units("fp8", "bfloat16")}
    rates = {"bfloat16": iter([90e9, 100e9, 80e9]), "fp8": iter([200e9, 150e9, 150e9])}
    limit = Limit(units, lambda request: Flops(80 * 10**9, 20 * 10**9), lambda dtype: next(rates[dtype]))
    [workload] = Workloads(Overrides(sizes=[64], repeats=3), (), {}).build("single", None)
    result = harness.measure(workload, contenders, contenders["calotype"], limit=limit)

    plain, fp8, stock = result["contenders"].values()
    assert (plain["mean_s"], plain["spread"]["mean_s"]) == (2.2, [2.0, 2.5])
    assert plain["share_of_limit"] == pytest.approx(1 / 2.2)
    assert fp8["share_of_limit"] == pytest.approx((0.4 + 0.2) / 1.1)
    assert stock["gains"] == {}
    processes = {name: {"startup_s": 1.0, "peak_host_mb": 1.0, "peak_gpu_mb": 0.0} for name in contenders}
    text = report.as_text({"model": "m", "machine": {}, "workloads": {"single-64": result}, "processes": processes})
    lines = [" ".join(line.split()) for line in text.splitlines()]
    for expected in (
        "| 2.2 (2 to 2.5) | 0.455 (0.4 to 0.5) |",
        "| calotype | diffusers | 1.00 (0.80 to 2.00) | level | 1.00 (0.80 to 2.00) | level |",
        "| calotype-fp8 | calotype | 2.00 (2.00 to 2.00) | faster | 2.00 (2.00 to 2.00) | faster |",
        "| single-64 | 80 | 20 | 100 (80 to 100) | 200 (150 to 200) |",
    ):
        assert any(expected in line for line in lines), expected


def test_products_and_fused_attention_are_counted_inside_the_denoiser_only():
    class Denoiser(nn.Linear):
        def forward(self, tokens):
            heads = super().forward(tokens).view(1, 10, 4, 8).transpose(1, 2)
            return F.scaled_dot_product_attention(heads, heads[:, :2, :6], heads[:, :2, :6], enable_gqa=True)

    denoiser = Denoiser(16, 32)
    with torch.no_grad(), arithmetic.counting([denoiser]) as counter:
        for _ in range(3):
            denoiser(torch.ones(10, 16) @ torch.ones(16, 16))
    denoiser(torch.ones(10, 16))
    assert counter.products == 3 * 2 * 10 * 16 * 32
    assert counter.attention == 3 * 4 * 10 * 6 * 32


def test_video_requests_suit_their_model():
    accepted = ("num_frames", "chunk_partition")
    workloads = Workloads(Overrides(frames=81), accepted, {}, animates=True)
    first, second = (workloads.request(64, 4).call() for _ in range(2))
    assert first["chunk_partition"] == [1, 3, 3, 3, 3, 3, 3, 2]
    assert first["image"].size == (64, 64)
    assert first["image"].tobytes() != second["image"].tobytes()
