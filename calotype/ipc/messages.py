"""Every message, grouped by receiver, and the envelope that carries it: msgpack `[version, {type, ...}]`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import msgspec

from calotype.config import DiffusionConfig
from calotype.handle import TensorHandle
from calotype.ipc import values
from calotype.outputs import BatchRunnerOutput, DiffusionOutput, RequestOutput, RunnerOutput
from calotype.request import Inputs
from calotype.scheduler_output import DiffusionSchedulerOutput
from calotype.weight_update import WeightUpdate

PROTOCOL_VERSION = 2


class ProtocolError(ValueError):
    """Bytes that are not a message for this receiver."""


class Message(msgspec.Struct, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


# Shared by both links.


class Hello(Message):
    """The first message of a client or worker, since a ROUTER cannot address a silent peer. Clients get one back."""

    pid: int


class Phase(Message):
    """What start-up is doing now."""

    name: str


class Rpc(Message):
    """A collective call: run a method of every worker's runner. `handles` has the tensors among its arguments."""

    call_id: int
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    timeout: float | None = None
    unique_reply_rank: int | None = None
    handles: list[TensorHandle] = []


class Reply(Message):
    """The one answer to a message with a `call_id`. `handles` has the tensors in its value."""

    call_id: int
    value: Any = None
    handles: list[TensorHandle] = []
    error: str | None = None
    error_type: str | None = None


class Release(Message):
    """The receiver may free these handles of its own."""

    keys: list[str]


class Shutdown(Message):
    """To a worker: exit. From a client: it is leaving and, with `engine`, ending the engine that it started."""

    engine: bool = False


# To the engine process, from a client.


class Submit(Message):
    call_id: int
    request_id: str
    prompt: str | None
    arguments: dict[str, Any] = {}
    inputs: Inputs = {}
    emit_progress: bool = False


class Abort(Message):
    request_id: str


class Control(Message):
    call_id: int
    action: Literal["stats", "sleep", "wake_up", "drain", "start_profile", "stop_profile", "latents", "check_lora"]
    argument: str | None = None


class CheckRoom(Message):
    """Before a client decodes pictures: would a request with such inputs be refused now?"""

    call_id: int
    num_bytes: int
    descriptors: int


class BeginUpdate(Message):
    """Have new weights checked, and wait for their turn. The reply says where to write those in host memory."""

    call_id: int
    update_id: str
    update: WeightUpdate


class CommitUpdate(Message):
    """Its tensors are written. The reply has the new version."""

    call_id: int
    update_id: str


class WithdrawUpdate(Message):
    update_id: str


class CancelRpc(Message):
    call_id: int


# To a client.


@dataclass(frozen=True)
class ModelInfo:
    """The loaded model: its diffusers pipeline, what it makes, the arguments it takes, and the engine's options.

    `picture_names` take pictures, whatever they are called. `video_names` take a video or a list of frames.
    `defaults` has every plain argument, with None where the default depends on the request. A video of the usual
    `frame_rate` has a multiple of `frame_multiple` frames, plus one. `has_alpha` is for a model with transparency.
    """

    pipeline: str
    output_kind: str
    arguments: tuple[str, ...]
    known_words: tuple[str, ...]
    config: DiffusionConfig
    default_steps: int | None
    picture_names: tuple[str, ...] = ()
    video_names: tuple[str, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)
    frame_rate: float | None = None
    frame_multiple: int = 1
    has_alpha: bool = False


class Welcome(Message):
    """The engine is ready."""

    info: ModelInfo


class Output(Message):
    output: RequestOutput


class Failure(Message):
    """The end of one request or, without an id, of the engine."""

    error_type: str
    error: str
    request_id: str | None = None


# To a worker.


@dataclass
class Mode:
    """What callers have switched on in all workers, and so in any worker that replaces one."""

    asleep: bool = False
    profile_prefix: str | None = None
    weight_updates: tuple[WeightUpdate, ...] = ()  # oldest first


class Start(Message):
    """Load the model. `store` is the file through which the ranks of a replica find each other."""

    config: DiffusionConfig
    model_path: str
    runner_class: str
    rank: int
    store: str
    cancel_flag: TensorHandle
    mode: Mode


class AllocatePool(Message):
    num_pages: int


class Step(Message):
    output: DiffusionSchedulerOutput


# To the engine, from a worker.


class Loaded(Message):
    """`default_pages` is `None` where the pool is to be sized from measured memory."""

    device: str
    dtype: str
    attention_backend: str
    cache_roles: list[str]
    default_pages: int | None
    report: dict[str, Any] = {}
    attention_timings: dict[str, float] = {}
    fused_chains: bool = False
    most_pages: int = 0
    """To which the pool may grow if weights make way."""
    memory: dict[str, Any] = {}
    fp8_products: bool = False
    cuda_graphs: bool = False


class PoolReady(Message):
    """`pool` is a handle as plain values. The engine passes it to replicas that want this rank's pages."""

    pool: dict[str, Any] | None = None


class StepDone(Message):
    """From a replica's leader. `loads` tells, for each load that has ended on all ranks, whether it worked.

    `decoding` names the requests for which a `DecodeDone` will follow, and `previewing` those whose progress comes
    as a `StepProgress`, in order with their previews.
    """

    step_id: int
    output: BatchRunnerOutput
    forwards: int = 0
    seconds: float = 0.0
    loads: dict[str, bool] = {}
    decoding: list[str] = []
    previewing: list[str] = []


class StepProgress(Message):
    """A step or chunk from inside a request that runs whole, or a step of one that is `previewing`."""

    request_id: str
    output: DiffusionOutput


class DecodeDone(Message):
    """The result of a large decode that ran beside later steps. `step_id` is the scheduler step that started it."""

    step_id: int
    output: RunnerOutput


class Broken(Message):
    """This worker cannot go on. `failed` names the requests to blame; `error_type` is set for a bad set-up."""

    error: str
    error_type: str | None = None
    failed: list[str] = []
    out_of_memory: bool = False


Call = Rpc | Control | CheckRoom | BeginUpdate | CommitUpdate
FromClient = Hello | Submit | Abort | Call | CancelRpc | WithdrawUpdate | Release | Shutdown
ToClient = Hello | Phase | Welcome | Reply | Release | Output | Failure
ToWorker = Start | AllocatePool | Step | Rpc | Release | Shutdown
FromWorker = Hello | Phase | Loaded | PoolReady | StepDone | StepProgress | DecodeDone | Reply | Broken

M = TypeVar("M")

_ENVELOPE = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])


def outputs_in(message: Message) -> dict[str, DiffusionOutput]:
    """The outputs, and so the result handles, that a worker's message carries, by request id."""
    match message:
        case StepDone(output=batch):
            return {entry.request_id: entry.result for entry in batch.runner_outputs if entry.result is not None}
        case DecodeDone(output=RunnerOutput(request_id, result=DiffusionOutput() as output)):
            return {request_id: output}
        case StepProgress(request_id, output):
            return {request_id: output}
    return {}


def rpc_of(method: str, args: Iterable[Any], kwargs: dict[str, Any] | None, **options: Any) -> Rpc:
    """A checked call, which owns the copies of its tensors."""
    (plain_args, plain_kwargs), handles = values.pack([list(args), kwargs or {}])
    rpc = round_trip(Rpc(0, method, plain_args, plain_kwargs, **options))
    rpc.handles = handles
    return rpc


def reply_of(call_id: int, value: Any) -> Reply:
    """Likewise, a checked reply."""
    plain, handles = values.pack(value)
    reply = round_trip(Reply(call_id, plain))
    reply.handles = handles
    return reply


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode((PROTOCOL_VERSION, message))


def round_trip(message: M) -> M:
    """`message` as its receiver will see it. Raises `ValueError` here if it would be refused there."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"only plain values (numbers, strings, bytes, lists, dicts) can be sent: {error}") from error


class Decoder(Generic[M]):
    """Decodes the messages of one receiver, checking the type of every field."""

    def __init__(self, messages: Any) -> None:
        self._body = msgspec.msgpack.Decoder(messages)

    def __call__(self, data: bytes) -> M:
        try:
            version, body = _ENVELOPE.decode(data)
            if version != PROTOCOL_VERSION:
                raise ValueError(f"the peer speaks protocol {version} and this release speaks {PROTOCOL_VERSION}")
            return self._body.decode(body)
        except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ProtocolError(f"bad message: {error}") from error
