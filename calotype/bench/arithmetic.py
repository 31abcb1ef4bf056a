"""What a request's matrix work amounts to, and the rate at which a device can do such work."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_SIDES = {"cpu": 2048, "cuda": 8192}
_LEAST_SECONDS = 0.1  # of a sample, which repeats the product until then


class FlopCounter(TorchDispatchMode):
    """Two operations for each multiply-add. torch's own counter misses the CPU's fused attention, and fails on flex."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.products = 0
        self.attention = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.name()
        if name == "flex_attention" or name.startswith("aten::_scaled_dot_product_"):
            query, key, value = args[:3]
            self.attention += 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        elif isinstance(func, torch._ops.OpOverload) and func.overloadpacket in flop_registry:
            self.products += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        return result


@contextlib.contextmanager
def counting(models: Sequence[nn.Module]) -> Iterator[FlopCounter]:
    """Counts inside the forwards of `models` only. Compiled blocks run eagerly meanwhile, so that they are seen."""
    counter = FlopCounter()

    def enter(*_: object) -> None:
        counter.__enter__()

    def leave(*_: object) -> None:
        counter.__exit__(None, None, None)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for model in models:
            stack.enter_context(model.register_forward_pre_hook(enter))
            stack.enter_context(model.register_forward_hook(leave, always_call=True))
        yield counter


def matrix_rate(device_name: str, dtype_name: str, threads: int) -> float:
    """Operations a second of a large square product. `dtype_name` is one of torch's, or "fp8"."""
    torch.set_num_threads(threads)
    device = torch.device(device_name)
    side = _SIDES[device.type]
    multiply = _product(side, device, dtype_name)

    def finish() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    multiply()
    finish()
    count = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < _LEAST_SECONDS or not count:
        multiply()
        finish()
        count += 1
    del multiply
    torch.cuda.empty_cache()  # the contenders need the memory
    return count * 2 * side**3 / seconds


def _product(side: int, device: torch.device, dtype_name: str) -> Callable[[], object]:
    """The second factor is transposed, as a linear layer's weight is."""
    factors = torch.randn(2, side, side, device=device)
    if dtype_name == "fp8":
        left, right = factors.to(torch.float8_e4m3fn)
        scale = torch.ones((), device=device)
        return lambda: torch._scaled_mm(left, right.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)
    left, right = factors.to(getattr(torch, dtype_name))
    product = torch.empty_like(left)
    return lambda: torch.mm(left, right.T, out=product)
