"""The half of a family that needs no torch: it checks a request, settles its defaults and states what it needs."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast

import numpy as np

from calotype.config import DiffusionConfig, unknown_name
from calotype.errors import InvalidRequestError
from calotype.handle import TensorHandle
from calotype.kv import DiffusionKVRequest
from calotype.models import arguments as checks
from calotype.models.arguments import Parameter
from calotype.models.checkpoint import DEFAULTS_FILE, Checkpoint
from calotype.models.hashing import digest
from calotype.models.lora_files import resolve_loras
from calotype.outputs import MediaKind
from calotype.request import Chunk, DiffusionRequest, DiffusionSamplingParams, LoRAFile, Plan

logger = logging.getLogger(__name__)

MAX_SEED = 2**64 - 1
ReadArray = Callable[[TensorHandle], np.ndarray]


@dataclass(frozen=True)
class Picture:
    """An input picture as a planner sees it. `key` names its pixels."""

    width: int
    height: int
    key: bytes


@dataclass
class Call:
    """A request being planned. `values` has every parameter, checked; `lay_out` may settle more of them.

    `given` names the arguments that the caller passed. `salt` belongs in every page hash.
    """

    request: DiffusionRequest
    values: dict[str, Any]
    given: frozenset[str]
    loras: tuple[LoRAFile, ...]
    config: DiffusionConfig
    read: ReadArray

    @property
    def salt(self) -> tuple[tuple[str, float], ...]:
        return tuple((lora.fingerprint, lora.scale) for lora in self.loras)

    def pictures(self, name: str) -> list[Picture]:
        handles = self.request.handles(name)
        if len(handles) > self.config.max_references:
            raise InvalidRequestError(
                f"{name} has {len(handles)} pictures and max_references is {self.config.max_references}"
            )
        pictures = []
        for handle in handles:
            if handle.kind != "picture" or handle.dtype != "uint8" or handle.shape[2:] not in ((3,), (4,)):
                raise InvalidRequestError(f"{name} takes paths, bytes, PIL pictures or numpy arrays of pixels")
            height, width, _ = handle.shape
            if not 0 < width * height <= self.config.max_input_pixels:
                raise InvalidRequestError(
                    f"{name} is {width}x{height} and max_input_pixels is {self.config.max_input_pixels}"
                )
            pixels = hashlib.sha256(self.read(handle).data).digest()
            pictures.append(Picture(width, height, digest(pixels, handle.shape)))
        return pictures

    def tensor(self, name: str, *shape: int | None) -> TensorHandle | None:
        """The tensor input `name`, if given. `None` in `shape` allows any positive length."""
        handle = self.request.inputs.get(name)
        if handle is None:
            return None
        actual = handle.shape if isinstance(handle, TensorHandle) else ()
        if len(actual) != len(shape) or any(not a or b not in (a, None) for a, b in zip(actual, shape, strict=True)):
            wanted = ", ".join("any" if length is None else str(length) for length in shape)
            raise InvalidRequestError(f"{name} must be one tensor of shape ({wanted}), not {actual or 'a list'}")
        assert isinstance(handle, TensorHandle)
        return handle

    def warn(self, message: str) -> None:
        logger.warning("request %s: %s", self.request.request_id, message)


@dataclass
class Layout:
    """A family's statement of one request: a sequence per guidance branch, the prompt's first.

    For a chunked request `prefix_len` is its largest history, and `target_len` its largest chunk.
    `encode_tokens` is the encoders' cost, in tokens of a forward. `details` goes to the workers.
    """

    sequences: list[DiffusionKVRequest]
    encode_tokens: int = 0
    chunks: tuple[Chunk, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)


class Capabilities:
    """What a family declares as data. `calotype.engine` has a query function for each."""

    supports_request_batch = False
    supports_request_cancellation = False
    support_image_input = False
    support_audio_input = False
    support_audio_output = False
    color_format = "RGB"
    dummy_run_num_frames: int | None = None


class Planner(Capabilities, ABC):
    """Runs in the engine process, on several threads at once."""

    family: ClassVar[str]
    """The import path of the `Family` that the workers load."""

    output_kind: MediaKind = "images"
    outputs_argument = "num_images_per_prompt"
    input_names: frozenset[str] = frozenset()
    """The arguments that are pictures or tensors."""

    supports_step_execution = True
    supports_request_batch = True
    supports_request_cancellation = True
    stores_kv = True
    warms_up = True
    per_row_fields = frozenset(
        {
            *("height", "width", "num_frames", "num_outputs_per_prompt", "quality", "output_type"),
            *("do_classifier_free_guidance", "true_cfg_scale", "guidance_scale", "guidance_scale_2"),
            *("guidance_scale_provided", "guidance_scale_2_provided", "max_sequence_length"),
        }
    )

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.defaults, self.known_words = checkpoint.generation_defaults()

    @classmethod
    def capabilities(cls, pipeline: str) -> Capabilities:
        """The class's own attributes. A planner that serves many pipelines answers for the one named."""
        return cast(Capabilities, cls)

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """The pipeline's own arguments with its own defaults, other than the prompt and `input_names`."""

    @abstractmethod
    def lay_out(self, call: Call) -> Layout:
        """Check what spans several arguments, settle what is still unset, and state the sequences."""

    @abstractmethod
    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        """The number of attention heads, and the feed-forward widths that tensor parallelism divides."""

    @abstractmethod
    def warmup_arguments(self) -> dict[str, Any]:
        """A small size that the model accepts."""

    @property
    def batches_requests(self) -> bool:
        """Whether, in request mode, this engine may put several requests in one cycle."""
        return self.supports_request_batch and (self.supports_step_execution or self.config.request_batching)

    def without_limits(self) -> Self:
        """For the engine's own requests, which a user's tight limits must not refuse."""
        limits = [name for name in vars(self.config) if name.startswith("max_")]
        unlimited = copy.copy(self)
        unlimited.config = dataclasses.replace(self.config, **{name: getattr(DiffusionConfig, name) for name in limits})
        return unlimited

    def heavy_arguments(self) -> dict[str, Any]:
        """With the defaults, the heaviest usual request. A GPU's pool and attention backend are chosen for it."""
        return {}

    def adopt_report(self, report: Mapping[str, Any]) -> None:
        """Receive `Family.report()` once the workers have loaded, before any request is planned."""
        try:
            self._settle({})
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{self.checkpoint.path / DEFAULTS_FILE}: {error}") from None

    def all_parameters(self) -> dict[str, Parameter]:
        config = self.config
        common = {
            "seed": Parameter(checks.integer(-(2**63), MAX_SEED)),
            "num_outputs_per_prompt": Parameter(checks.integer(1, config.max_outputs, "max_outputs"), 1),
            "output_type": Parameter(checks.choice("pil", "np", "pt", "latent"), "pil"),
            "output_device": Parameter(checks.choice("cpu", "cuda"), "cpu"),
            "lora": Parameter(lambda name, value: value),
            "quality": Parameter(checks.choice("exact", "fast"), "exact"),
            "vae_tiling": Parameter(checks.boolean, False),
            "preview_every": Parameter(checks.integer(1, config.max_steps)),
        }
        return common | self.parameters()

    def schedule_parameters(self, steps: int) -> dict[str, Parameter]:
        """`num_inference_steps` with its default, and `sigmas`."""
        return {
            "num_inference_steps": Parameter(checks.integer(1, self.config.max_steps, "max_steps"), steps),
            "sigmas": Parameter(checks.list_of(checks.number(0, 1), self.config.max_steps, "max_steps")),
        }

    def default_steps(self) -> int | None:
        """The steps of a request that names no schedule, if the pipeline says."""
        values = self._settle({})
        return len(values.get("sigmas") or ()) or values.get("num_inference_steps")

    def argument_names(self) -> list[str]:
        return sorted({*self.all_parameters(), *self.input_names, self.outputs_argument, "priority"})

    def plan(self, request: DiffusionRequest, read: ReadArray) -> DiffusionRequest:
        """A copy of `request` with every default settled and its plan attached."""
        given = {name: value for name, value in request.sampling_params.arguments().items() if value is not None}
        for name in request.inputs.keys() - self.input_names:
            if name in self.all_parameters():
                raise InvalidRequestError(f"{name} cannot be a picture or tensor")
            raise unknown_name("argument", name, self.argument_names())
        for name in given.keys() & self.input_names:
            raise checks.refuse(name, given[name], "a picture or tensor")
        if request.prompt is not None:
            checks.text(self.config.max_prompt_chars)("prompt", request.prompt)
        priority = checks.integer(-(2**31), 2**31)("priority", request.priority)
        values = self._settle(given)
        loras = resolve_loras(values.pop("lora", None), self.config.max_loras)
        call = Call(request, values, frozenset(given), loras, self.config, read)
        outputs = values["num_outputs_per_prompt"]
        if values["seed"] is None:
            values["seed"] = secrets.randbits(32)
        checks.integer(-(2**63), MAX_SEED - outputs + 1)("seed", values["seed"])
        if values.get("output_device") == "cuda" and values["output_type"] not in ("pt", "latent"):
            raise InvalidRequestError("output_device='cuda' needs output_type 'pt' or 'latent'")

        layout = self.lay_out(call)
        self._check_size(values)
        sampling = DiffusionSamplingParams.from_arguments({k: v for k, v in values.items() if v is not None})
        sampling.num_inference_steps = sampling.num_steps or None
        sampling.step_index = request.sampling_params.step_index
        sampling.guidance_scale_provided = "guidance_scale" in given
        sampling.guidance_scale_2_provided = "guidance_scale_2" in given
        sampling.do_classifier_free_guidance = len(layout.sequences) == 2
        if sampling.step_index and (layout.chunks or not 0 < sampling.step_index < sampling.num_steps):
            raise InvalidRequestError(f"cannot start at step {sampling.step_index} of {sampling.num_steps}")
        planned = dataclasses.replace(request, sampling_params=sampling, priority=priority, loras=call.loras)
        planned.lora_int_id = int.from_bytes(digest(call.salt)[:7]) if call.loras else None
        _attach(planned, layout, outputs)
        return planned

    def _settle(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The pipeline's defaults, then the checkpoint's, then the caller's arguments."""
        parameters = self.all_parameters()
        values = {name: parameter.default for name, parameter in parameters.items()}
        for source in (self.defaults, given):
            if {self.outputs_argument, "num_outputs_per_prompt"} <= source.keys():
                raise InvalidRequestError(f"{self.outputs_argument} and num_outputs_per_prompt are the same: give one")
            if "num_inference_steps" in source and "sigmas" in values:
                values["sigmas"] = None
            for name, value in source.items():
                known = "num_outputs_per_prompt" if name == self.outputs_argument else name
                if known not in parameters:
                    raise unknown_name("argument", name, self.argument_names())
                values[known] = parameters[known].check(name, value)
        return values

    def _check_size(self, values: Mapping[str, Any]) -> None:
        height, width, frames = (values.get(name) or 1 for name in ("height", "width", "num_frames"))
        if height * width > self.config.max_pixels:
            raise InvalidRequestError(
                f"width x height is {width}x{height} = {width * height} and max_pixels is {self.config.max_pixels}"
            )
        if frames > self.config.max_frames:
            raise InvalidRequestError(f"num_frames is {frames} and max_frames is {self.config.max_frames}")


def _attach(request: DiffusionRequest, layout: Layout, outputs: int) -> None:
    """Outputs share a prefix, but each has its own history."""
    branches = layout.sequences
    copies = outputs if layout.chunks else 1
    request.diffusion_kv_requests = tuple(
        dataclasses.replace(sequence, sequence_id=copy * len(branches) + branch, branch=branch)
        for copy in range(copies)
        for branch, sequence in enumerate(branches)
    )
    step_tokens = max(1, outputs * sum(sequence.target_len for sequence in branches))
    decode_tokens = 0 if request.sampling_params.output_type == "latent" else step_tokens // max(1, len(branches))
    request.plan = Plan(step_tokens, layout.encode_tokens, decode_tokens, layout.chunks, layout.details)
