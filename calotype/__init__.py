"""Calotype: an inference engine for diffusion transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from calotype.errors import (
    CalotypeError,
    DiffusionRequestAbortedError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    QueueFullError,
)

if TYPE_CHECKING:
    from calotype.client import AsyncClient, AsyncJob, Client, Event, Job, Result

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "CalotypeError",
    "Client",
    "DiffusionRequestAbortedError",
    "EngineDeadError",
    "Event",
    "GenerationError",
    "InvalidRequestError",
    "Job",
    "QueueFullError",
    "Result",
]


def __getattr__(name: str) -> Any:
    # The engine, the workers and `calotype --help` all import this package, and none needs the client.
    if name in __all__:
        return getattr(importlib.import_module("calotype.client"), name)
    raise AttributeError(f"module 'calotype' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
