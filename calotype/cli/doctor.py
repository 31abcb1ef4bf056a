"""`calotype doctor`: what this machine offers, found by trying it, or how a model would fit a GPU."""

import argparse
import os
import platform
import warnings
from collections.abc import Callable
from importlib import metadata

from calotype import __version__
from calotype.cli.options import add_engine_options, engine_options, flag_of, positive_integer, positive_number
from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError, describe

_PACKAGES = ("torch", "triton", "diffusers", "transformers", "numpy", "pyzmq", "msgspec")
_SIZES = {"height": "height in pixels", "width": "width in pixels", "num_frames": "number of frames"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.add_argument("--gpu-gb", type=positive_number, metavar="N", help="plan for a GPU of this advertised size")
    for name, meaning in _SIZES.items():
        summary = f"the {meaning} of the request to plan for"
        parser.add_argument(flag_of(name), type=positive_integer, metavar="N", help=summary)
    add_engine_options(parser, needs_model=False)


def run(parsed: argparse.Namespace) -> int:
    options = engine_options(parsed)
    size = {name: value for name in _SIZES if (value := getattr(parsed, name))}
    if parsed.model is not None:
        from calotype.cli import fit

        return fit.report(DiffusionConfig.from_options(parsed.model, **options), parsed.gpu_gb, size)
    if options or size or parsed.gpu_gb:
        raise InvalidRequestError(f"{flag_of(next(iter(options | size), 'gpu_gb'))} needs a model to plan for")
    return _check_machine()


def _check_machine() -> int:
    checks: dict[str, Callable[[], str]] = {
        "calotype": lambda: __version__,
        "python": lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: lambda name=name: metadata.version(name) for name in _PACKAGES},
        "devices": _devices,
        "attention backend": _attention_backend,
        "shared memory": _shared_memory,
        "CUDA IPC": _cuda_ipc,
    }
    healthy = True
    for name, check in checks.items():
        try:
            answer = check()
        except Exception as error:
            answer = f"FAILED: {describe(error)}"
            healthy = False
        print(f"{name:<18} {answer}", flush=True)
    return 0 if healthy else 1


def _devices() -> str:
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f"cuda:{index} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB)" for index, gpu in enumerate(gpus)]
    why_none = "no GPU is visible" if torch.version.cuda else "no GPU: this torch is built without CUDA"
    return "; ".join([f"cpu ({len(os.sched_getaffinity(0))} cores)", *(names or [why_none])])


def _attention_backend() -> str:
    import torch

    from calotype.attention import select_backend, tuning
    from calotype.attention.samples import AttentionShape
    from calotype.attention.selection import fastest_backend

    if not torch.cuda.is_available():
        return f"{select_backend('auto', 'cpu', torch.float32, 128).name} (on a CPU, Triton only interprets)"
    shape = AttentionShape(heads=32, head_size=128, dtype=torch.bfloat16)
    device = torch.device("cuda", 0)
    with warnings.catch_warnings(record=True, action="always") as problems:
        backend, timings = fastest_backend(shape, device)
        chains = "fused" if tuning.use_checked_chains(shape, device) else "unfused"
    times = ", ".join(f"{name} {milliseconds:.2f} ms" for name, milliseconds in timings.items())
    return "; ".join([f"{backend.name} with {chains} chains ({times})", *(str(each.message) for each in problems)])


def _shared_memory() -> str:
    import numpy as np

    from calotype import ipc

    if ipc.read(ipc.export(np.arange(8))).tolist() != list(range(8)):
        raise OSError("a tensor came back changed")
    return "works (memfd)"


def _cuda_ipc() -> str:
    import torch

    from calotype.ipc import cuda

    if not torch.cuda.is_available():
        return "unavailable without a GPU"
    if cuda.works(torch.device("cuda", 0)):
        return "works"
    return "does not work here, so tensors will pass through host memory"
