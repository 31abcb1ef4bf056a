"""The half of a family that needs no torch: it checks a request, settles its defaults and states what it needs."""

import copy
import dataclasses
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, cast

from calotype.config import DiffusionConfig, unknown_name
from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.arguments import Parameter
from calotype.inputs.call import Call, ReadArray
from calotype.inputs.checkpoint import DEFAULTS_FILE, Checkpoint
from calotype.inputs.hashing import digest
from calotype.inputs.lora_files import resolve_loras
from calotype.kv import DiffusionKVRequest
from calotype.outputs import MediaKind
from calotype.request import IN_MEMORY, Chunk, DiffusionRequest, DiffusionSamplingParams, Plan
from calotype.segments import Branch

MAX_SEED = 2**64 - 1


@dataclass
class Layout:
    """What one request needs: a sequence per guidance branch, the prompt's first.

    For a chunked request `prefix_len` is its largest history, and `target_len` its largest chunk.
    `encode_tokens` is the encoders' cost, in tokens of a forward. `details` and `branches` go to the workers.
    """

    sequences: list[DiffusionKVRequest]
    encode_tokens: int = 0
    chunks: tuple[Chunk, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)
    branches: tuple[Branch, ...] = ()
    first_step: int = 0


class Reading(NamedTuple):
    """How the workers read a picture: converted to `mode`, if any, and then resized with Lanczos."""

    height: int
    width: int
    mode: str | None = "RGB"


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
    required_pictures: tuple[str, ...] = ()
    """Those without which no request runs. The engine's own requests pass white pictures for them."""
    picture_names: frozenset[str] = frozenset()
    """Inputs that take pictures. The client knows those that are named like `image` without being told."""
    video_names: frozenset[str] = frozenset()
    """The inputs that take a list with one entry for each frame."""
    frame_rate: float | None = None
    frame_multiple = 1

    supports_step_execution = True
    supports_request_batch = True
    supports_request_cancellation = True
    shares_unevenly = False
    """Whether the transformer states its widths of heads as `Heads`, so that the ranks need not divide them."""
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

    @classmethod
    def why_adapter(cls, checkpoint: Checkpoint, config: DiffusionConfig) -> str | None:
        """A reason to leave this checkpoint, with these options, to the diffusers adapter."""
        return None

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """The pipeline's own arguments with its own defaults, other than the prompt and `input_names`."""

    @abstractmethod
    def lay_out(self, call: Call) -> Layout:
        """Check what spans several arguments, settle what is still unset, and state the sequences."""

    @abstractmethod
    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        """The number of K/V heads, and the feed-forward widths that tensor parallelism divides."""

    @abstractmethod
    def warmup_arguments(self) -> dict[str, Any]:
        """A small size that the model accepts."""

    @property
    def batches_requests(self) -> bool:
        """Whether, in request mode, this engine may run several requests together."""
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

    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        """By argument, what the engine's own requests pass in place of a prompt if the encoder is left out."""
        return {}

    def picture_readings(self, planned: DiffusionRequest) -> dict[tuple[str, int], Reading]:
        """By argument and index, the pictures that are read in one way only. The engine holds them no larger."""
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
            "lora": Parameter(checks.anything),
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

    def solver_parameters(self) -> dict[str, Parameter]:
        """`scheduler` and `flow_shift`. Only a worker can tell which classes suit the model."""
        return {"scheduler": Parameter(checks.scheduler_name), "flow_shift": Parameter(checks.number(1e-3, 1e3))}

    def warn_of_distilled_defaults(self, call: Call, **made_for: float) -> None:
        """For a distilled model, whose pipeline's defaults are those of the model that it was distilled from."""
        chosen = {*call.given, *self.defaults}
        if "sigmas" in chosen:
            chosen.add("num_inference_steps")
        for name, value in made_for.items():
            if name not in chosen:
                call.warn(f"this distilled model wants {name}={value}, and the default of {call.values[name]:g} runs")

    def default_steps(self) -> int | None:
        """The steps of a request that names no schedule, if the pipeline says."""
        values = self._settle({})
        return len(values.get("sigmas") or ()) or values.get("num_inference_steps")

    def plain_defaults(self) -> dict[str, Any]:
        """Each argument that is no picture or tensor, with its default."""
        return self._settle({})

    def argument_names(self) -> list[str]:
        return sorted({*self.all_parameters(), *self.input_names, self.outputs_argument, "priority"})

    def plan(self, request: DiffusionRequest, read: ReadArray) -> DiffusionRequest:
        """A copy of `request` with every default settled and its plan attached."""
        call = self._check(request, read)
        layout = self.lay_out(call)
        call.check_size(call.values)
        planned = dataclasses.replace(
            call.request,
            sampling_params=_sampling_params(call, layout),
            priority=checks.integer(-(2**31), 2**31)("priority", request.priority),
            loras=call.loras,
            lora_int_id=None,
            warnings=tuple(call.warnings),
        )
        if call.loras:
            planned.lora_int_id = int.from_bytes(digest(call.salt)[:7])
        _attach(planned, layout)
        return planned

    def _check(self, request: DiffusionRequest, read: ReadArray) -> Call:
        """Check each argument by itself, and fill in the defaults."""
        given = {name: value for name, value in request.sampling_params.arguments().items() if value is not None}
        inputs = {name: value for name, value in request.inputs.items() if not name.startswith(IN_MEMORY)}
        for name in inputs.keys() - self.input_names:
            if name in self.all_parameters():
                raise InvalidRequestError(f"{name} cannot be a picture or tensor")
            raise unknown_name("argument", name, self.argument_names())
        for name in given.keys() & self.input_names:
            raise checks.refuse(name, given[name], "a picture or tensor")
        if request.prompt is not None:
            checks.text(self.config.max_prompt_chars)("prompt", request.prompt)
        values = self._settle(given)
        if values["seed"] is None:
            values["seed"] = secrets.randbits(32)
        checks.integer(-(2**63), MAX_SEED - values["num_outputs_per_prompt"] + 1)("seed", values["seed"])
        returns_tensors = values["output_type"] in ("pt", "latent") or values.get("return_trajectory")
        if values.get("output_device") == "cuda" and not returns_tensors:
            raise InvalidRequestError("output_device='cuda' needs output_type 'pt' or 'latent'")
        loras = resolve_loras(values.pop("lora", None), self.config.max_loras, inputs=request.inputs)
        return Call(dataclasses.replace(request, inputs=inputs), values, frozenset(given), loras, self.config, read)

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


def _sampling_params(call: Call, layout: Layout) -> DiffusionSamplingParams:
    settled = {name: value for name, value in call.values.items() if value is not None}
    sampling = DiffusionSamplingParams.from_arguments(settled)
    sampling.num_inference_steps = sampling.num_steps or None
    sampling.step_index = call.request.sampling_params.step_index or layout.first_step
    sampling.guidance_scale_provided = "guidance_scale" in call.given
    sampling.guidance_scale_2_provided = "guidance_scale_2" in call.given
    sampling.do_classifier_free_guidance = len(layout.sequences) > 1
    if sampling.step_index and (layout.chunks or not 0 < sampling.step_index < sampling.num_steps):
        raise InvalidRequestError(f"cannot start at step {sampling.step_index} of {sampling.num_steps}")
    return sampling


def _attach(request: DiffusionRequest, layout: Layout) -> None:
    """Outputs share the sequence of each branch, except in a chunked request, where each has its own history."""
    outputs = len(request.sampling_params.seeds)
    sequences: list[DiffusionKVRequest] = []
    for _ in range(outputs if layout.chunks else 1):
        for branch, sequence in enumerate(layout.sequences):
            sequences.append(dataclasses.replace(sequence, sequence_id=len(sequences), branch=branch))
    request.diffusion_kv_requests = tuple(sequences)

    num_branches = max(1, len(layout.sequences))
    step_tokens = max(1, outputs * sum(sequence.target_len for sequence in layout.sequences))
    decode_tokens = 0 if request.sampling_params.output_type == "latent" else step_tokens // num_branches
    request.plan = Plan(
        step_tokens, layout.encode_tokens, decode_tokens, layout.chunks, layout.details, layout.branches, num_branches
    )
