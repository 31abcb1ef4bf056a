"""What `Client` and `AsyncClient` share: everything but the waiting."""

import contextlib
import math
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from calotype.client.arguments import BulkyArguments, split_arguments, to_plain
from calotype.client.connection import Connection
from calotype.client.job import BaseJob
from calotype.client.launch import EngineProcess
from calotype.client.progress import Progress
from calotype.config import DiffusionConfig
from calotype.errors import EngineDeadError, InvalidRequestError
from calotype.ipc import process
from calotype.ipc.messages import ModelInfo, Submit, rpc_of
from calotype.ipc.tensors import is_tensor

StrPath = str | os.PathLike[str]
Prompts = str | Sequence[str] | None
OnPhase = Callable[[str], object]
J = TypeVar("J", bound=BaseJob)

_PER_PROMPT = {"negative_prompt": "prompts", "seed": "seeds"}  # with what a list of each holds


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Say which of several prompts was refused."""
    try:
        yield
    except InvalidRequestError as error:
        if count == 1:
            raise
        raise InvalidRequestError(f"the request for prompt[{index}]: {error}") from None


@contextlib.contextmanager
def aborting_on_error(jobs: Sequence[BaseJob]) -> Iterator[None]:
    """A call that fails or is interrupted leaves none of its jobs running."""
    try:
        yield
    except BaseException:
        for job in jobs:
            job.abort()
        raise


class BaseClient:
    _connection: Connection
    _public_address: str | None = None

    def __init__(self, model: StrPath, *, on_phase: OnPhase | None = None, **options: Any) -> None:
        config = DiffusionConfig.from_options(model, **options)
        self._public_address = config.socket_path and os.path.abspath(config.socket_path)
        engine = EngineProcess(config)
        self._attach(Connection(engine.address, engine, math.inf, on_phase))

    @classmethod
    def _join(cls, address: StrPath, timeout: float, on_phase: OnPhase | None) -> Self:
        path = os.path.abspath(os.fspath(address).removeprefix("ipc://"))
        if not os.path.exists(path) or not os.access(path, os.W_OK):
            raise EngineDeadError(f"this user has no engine at {path}; start one with `calotype serve`")
        process.raise_descriptor_limit()
        client = cls.__new__(cls)
        client._attach(Connection(path, None, timeout, on_phase))
        return client

    def _attach(self, connection: Connection) -> None:
        self._connection = connection
        weakref.finalize(self, connection.close)

    @property
    def address(self) -> str:
        """Where other programs of this user can `connect` to the same engine."""
        return self._public_address or self._connection.address

    @property
    def info(self) -> ModelInfo:
        return self._connection.ready.result()

    def _prepare(
        self, prompts: Sequence[Any], arguments: dict[str, Any], *, events: bool
    ) -> tuple[list[Submit], BulkyArguments]:
        """One message per prompt, still without inputs. `negative_prompt` and `seed` may be lists of as many."""
        plain, bulky = split_arguments(arguments, self.info)
        if not events and plain.get("preview_every") is not None:
            raise InvalidRequestError("preview_every needs submit(), whose job has events")
        if len(prompts) > (limit := self.info.config.max_queue_size):
            raise InvalidRequestError(f"prompt lists {len(prompts)} prompts and max_queue_size is {limit}")
        per_prompt = {name: plain[name] for name in _PER_PROMPT if isinstance(plain.get(name), list)}
        for name, values in per_prompt.items():
            if len(values) != len(prompts):
                listed = f"{len(values)} {_PER_PROMPT[name]}"
                raise InvalidRequestError(f"{name} lists {listed} and prompt lists {len(prompts)}")
        submits = []
        for index, prompt in enumerate(prompts):
            if not isinstance(prompt, str | None):
                raise InvalidRequestError(f"prompt must be a string, not {type(prompt).__name__}")
            own = plain | {name: values[index] for name, values in per_prompt.items()}
            submits.append(Submit(0, uuid.uuid4().hex, to_plain("prompt", prompt), own, {}, events))
        return submits, bulky

    def _attach_inputs(self, submits: Sequence[Submit], bulky: BulkyArguments) -> None:
        """Blocks. Nothing is decoded or copied for a request that the engine has no room for."""
        self._connection.call(bulky.check_room_message()).result()
        inputs = bulky.export()
        for submit in submits:
            submit.inputs = inputs

    def _send(self, submit: Submit, job_class: type[J], jobs: list[J]) -> Future[None]:
        """The job joins `jobs` before its request leaves, so that no Ctrl-C can leave a request without one."""
        progress = Progress(submit)
        jobs.append(job_class(self, self._connection, progress))
        return self._connection.call(submit, progress)

    def _rpc(
        self, method: str, timeout: float | None, args: Sequence[Any], kwargs: dict[str, Any] | None, rank: int | None
    ) -> Future[Any]:
        if isinstance(rank, bool):
            raise ValueError(f"unique_reply_rank must be a rank, not {rank!r}")
        if is_tensor(args) or is_tensor(timeout):
            raise ValueError("pass a tensor in a list of arguments, as in args=[tensor]")
        return self._connection.call(rpc_of(method, args, kwargs, timeout=timeout, unique_reply_rank=rank))
