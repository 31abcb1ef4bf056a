"""Stopping a decode that nobody wants any more. A VAE calls its decoder for each output, tile and run of frames."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from torch import nn

from calotype.errors import DiffusionRequestAbortedError

_is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


def make_decoders_cancellable(family: nn.Module) -> None:
    for name, module in family.named_modules():
        if name.endswith("vae.decoder"):
            module.register_forward_pre_hook(_stop_if_cancelled)


@contextlib.contextmanager
def decode_until(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """In this block and on this thread, a decoder raises `DiffusionRequestAbortedError` once it `is_cancelled`."""
    token = _is_cancelled.set(is_cancelled)
    try:
        _stop_if_cancelled()
        yield
    finally:
        _is_cancelled.reset(token)


def _stop_if_cancelled(*hook_arguments: object) -> None:
    if _is_cancelled.get()():
        raise DiffusionRequestAbortedError("the decode was cancelled")
