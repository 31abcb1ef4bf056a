"""Choosing a worker's device, and everything that differs between a GPU and a CPU."""

import contextlib
import gc
import os
from collections.abc import Iterator

import torch

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.memory import host
from calotype.memory.wording import gib

CONTEXT_BYTES = 700 * 2**20
"""About what CUDA itself takes of a GPU."""
_CPU_PAGES = 512
_MARGIN = 0.05


def choose_device(config: DiffusionConfig, rank: int) -> torch.device:
    """Worker `rank` takes the GPU that many places after the configured one."""
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first = int(config.device.partition(":")[2] or 0)
    available = max(0, torch.cuda.device_count() - first)
    if available < config.world_size:
        advice = f"choose parallel sizes whose product is at most {available}" if available else "use device='cpu'"
        raise InvalidRequestError(
            f"this layout needs {config.world_size} GPU(s) from cuda:{first} on and torch sees {available}; {advice}"
        )
    torch.cuda.set_device(first + rank)
    return torch.device("cuda", first + rank)


def choose_dtype(config: DiffusionConfig, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def default_pages(device: torch.device, page_bytes: int, workers: int) -> int | None:
    """A fixed pool on a CPU, where untouched pages cost nothing. On a GPU it has to be measured."""
    if device.type == "cuda":
        return None
    quarter_of_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
    return max(1, min(_CPU_PAGES, quarter_of_memory // workers // page_bytes))


def spare_bytes(device: torch.device, utilization: float) -> int:
    """What is left of the allowed share of a GPU beside everything allocated so far, at its peak."""
    torch.cuda.synchronize(device)
    free, total = torch.cuda.mem_get_info(device)
    return int(free - total * (1 - utilization))  # torch still holds its peak: nothing has emptied its cache


def room_for_model(device: torch.device, utilization: float, asleep: bool) -> tuple[int, int]:
    """What an empty worker's tensors could take of a GPU, and what they may. Asleep, it counts on getting all back."""
    free, total = torch.cuda.mem_get_info(device)
    if asleep:
        free = max(free, total - CONTEXT_BYTES)
    return free, int(free - total * (1 - utilization))


def allocated_bytes(device: torch.device) -> int:
    """What tensors hold now. A CPU keeps no such figure."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def used_bytes(device: torch.device) -> int:
    """What tensors hold of a GPU, or this process of the host's memory."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else host.own_bytes()


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host.host_memory().total


def free_bytes(device: torch.device) -> int:
    """What new tensors could take of a GPU: its free memory, and what torch has cached."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def margin_bytes(device: torch.device) -> int:
    """What no plan may count on. Torch's cache fragments, and cuDNN takes more workspace at some times than others."""
    _, total = torch.cuda.mem_get_info(device)
    return int(_MARGIN * total)


def take_peak_mb(device: torch.device) -> float:
    """The highest allocation since the last call. A CPU keeps no such figure."""
    if device.type != "cuda":
        return 0.0
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / 2**20


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_cached_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def release_all_memory(device: torch.device) -> None:
    """For an idle device. A cuBLAS workspace would keep the whole segment that it lies in, a model's perhaps."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch._C._cuda_clearCublasWorkspaces()
    release_cached_memory(device)


@contextlib.contextmanager
def explaining_shortage(device: torch.device, doing: str, advice: str) -> Iterator[None]:
    """For moving weights onto a GPU, which goes wrong only if it has less room than the plan found."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        free, total = torch.cuda.mem_get_info(device)
        figures = f"{gib(allocated_bytes(device))} of weights on it and {gib(free)} of its {gib(total)} free"
        raise InvalidRequestError(
            f"the GPU ran out of memory while {doing}, with {figures}; free it of other programs, {advice}"
        ) from error


def mark(device: torch.device) -> torch.cuda.Event | None:
    """An event after the work queued so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class Pacer:
    """Keeps one forward queued on the GPU: enough that it never idles, and no more, so aborts stay prompt."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_forward: torch.cuda.Event | None = None

    def pace(self) -> None:
        """Call after queueing each forward."""
        previous = self._last_forward
        self._last_forward = mark(self._device)
        if previous is not None:
            previous.synchronize()

    def wait(self) -> None:
        if self._last_forward is not None:
            self._last_forward.synchronize()


def bind_thread(device: torch.device) -> None:
    """A new thread's device is the first GPU, on which a stray CUDA call would open a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device.index)


def side_stream(device: torch.device) -> torch.cuda.Stream | None:
    """Keep it: the allocator reuses memory only on the stream that first took it."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


@contextlib.contextmanager
def beside_steps(stream: torch.cuda.Stream | None, after: torch.cuda.Event | None) -> Iterator[None]:
    """For a second thread: work on `stream` that starts `after` a mark and has finished on exit."""
    with torch.inference_mode():
        if stream is None or after is None:
            yield
            return
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            stream.wait_event(after)
            try:
                yield
            finally:
                stream.synchronize()
