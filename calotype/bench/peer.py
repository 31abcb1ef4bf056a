"""The process of a `Peer`: diffusers, serving one request at a time in arrival order."""

import os
import sys
import time
from typing import Any

import msgspec
import numpy as np
import torch
from torch._dynamo.utils import counters

from calotype.bench.arithmetic import counting
from calotype.bench.stock import component_dtypes, load_pipeline, random_transformer
from calotype.bench.workloads import Flops, PeerOrder, PeerReply, Request, sleep_until
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.ipc.process import die_with_parent

_DENOISERS = ("transformer", "transformer_2", "unet")
_MOST_SHAPES = 256


def load(config: DiffusionConfig, *, compiled: bool) -> Any:
    device = torch.device(config.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu"))
    dtype = getattr(torch, config.dtype.replace("auto", "bfloat16" if device.type == "cuda" else "float32"))
    checkpoint = Checkpoint(config.model)
    given: dict[str, Any] = {}
    if config.trust_remote_code:
        given["trust_remote_code"] = True
    if config.load_format == "random":
        given |= {
            name: random_transformer(checkpoint, name, device, dtype) for name in _DENOISERS if checkpoint.has(name)
        }
    pipeline = load_pipeline(checkpoint.path, dtype=component_dtypes(checkpoint, dtype), **given).to(device)
    pipeline.set_progress_bar_config(disable=True)
    if compiled:
        _compile(pipeline)
    return pipeline


def _denoisers(pipeline: Any) -> list[Any]:
    return [model for name in _DENOISERS if (model := pipeline.components.get(name)) is not None]


def _compile(pipeline: Any) -> None:
    """For each shape anew. By default a second size gets slower, dynamic code, and a ninth graph runs eagerly."""
    torch._dynamo.config.recompile_limit = _MOST_SHAPES
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    for denoiser in _denoisers(pipeline):
        if denoiser._repeated_blocks:
            denoiser.compile_repeated_blocks(dynamic=False)
        else:
            denoiser.compile(dynamic=False)


def count(pipeline: Any, request: Request) -> Flops:
    with counting(_denoisers(pipeline)) as counter:
        pipeline(generator=torch.Generator("cpu").manual_seed(request.seed), **request.call())
    return Flops(counter.products, counter.attention)


def serve(pipeline: Any, requests: list[Request], outputs_path: str) -> PeerReply:
    calls = [request.call() for request in requests]
    finished = []
    outputs = []
    origin = time.perf_counter()
    for request, call in zip(requests, calls, strict=True):
        sleep_until(origin + request.arrival)
        outputs.append(pipeline(generator=torch.Generator("cpu").manual_seed(request.seed), **call)[0])
        finished.append(time.perf_counter() - origin)
    np.savez(outputs_path, *outputs)
    device = pipeline.device
    graphs = counters["aot_autograd"]["total"]  # dynamo's own count has those that an eager flex_attention traces
    if device.type != "cuda":
        return PeerReply(finished, 0.0, None, graphs)
    peak_mb = torch.cuda.max_memory_allocated(device) / 2**20
    return PeerReply(finished, peak_mb, torch.cuda.get_device_name(device), graphs)


def main(name: str, parent_pid: str, config: str, outputs_path: str) -> None:
    die_with_parent(int(parent_pid))
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # whatever a library prints must not pass for a reply
        pipeline = load(msgspec.json.decode(config, type=DiffusionConfig), compiled=name == "compiled")
        device = pipeline.device
        orders = msgspec.json.Decoder(PeerOrder)
        for line in sys.stdin:
            order = orders.decode(line)
            reply: PeerReply | Flops | None = None
            if order == "sleep":
                pipeline.to("cpu", silence_dtype_warnings=True)
                torch.cuda.empty_cache()
            elif order == "wake_up":
                pipeline.to(device)
            elif isinstance(order, Request):
                reply = count(pipeline, order)
            else:
                reply = serve(pipeline, order, outputs_path)
            replies.write(msgspec.json.encode(reply) + b"\n")
            replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
