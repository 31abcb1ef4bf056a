"""The planner of a family that declares typed arguments and describes each request as segments."""

import dataclasses
import math
import typing
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.arguments import Check, Parameter
from calotype.inputs.call import Call, ReadArray
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.layout import lay_out_branches
from calotype.inputs.planner import Layout, Planner, Reading
from calotype.inputs.rollouts import TokenBytes, plan_rollout, rollout_parameters
from calotype.request import DiffusionRequest
from calotype.segments import Branch, Picture, Prompt, argument_prefix

_USUAL_PROMPT_TOKENS = 512

A = TypeVar("A", bound=msgspec.Struct)

AttentionOptions = Annotated[dict[str, Any] | None, checks.dictionary]
"""The type of the argument `attention_kwargs` or `joint_attention_kwargs`."""


class SegmentPlanner(Planner, Generic[A]):
    """A subclass names the class of its `arguments` and implements `describe`. The rest is derived."""

    arguments: type[A]
    """A field for each plain argument, with its default.

    Sizes and schedules are checked by their names, and numbers, strings and booleans by their types.
    Anything else needs its check in `Annotated`.
    """

    input_names = frozenset({"latents", "prompt_embeds", "negative_prompt_embeds"})
    side_multiple = 16
    frame_multiple = 4
    shares_unevenly = True
    heads: int
    """Of keys and values, if those are fewer than of queries."""
    text_width: int = 0
    """The width of `prompt_embeds`, for a model that takes them."""
    text_layers: int | None = None
    """How many hidden states they have for each token, if those lie on an axis of their own."""

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        self.read_checkpoint()
        self._annotations = typing.get_type_hints(self.arguments, include_extras=True)
        self._token_bytes = TokenBytes()

    @abstractmethod
    def read_checkpoint(self) -> None:
        """Read the small files that planning needs, and set `heads` and whatever else above depends on them."""

    @abstractmethod
    def describe(self, call: Call, arguments: A) -> list[Branch]:
        """Check what spans several arguments, settle those still unset, and state the tokens of each branch."""

    def parameters(self) -> dict[str, Parameter]:
        defaults = msgspec.structs.asdict(self.arguments())
        return {name: Parameter(self._check_for(name, self._annotations[name]), defaults[name]) for name in defaults}

    def all_parameters(self) -> dict[str, Parameter]:
        return self.solver_parameters() | rollout_parameters(self.config) | super().all_parameters()

    def adopt_report(self, report: Mapping[str, Any]) -> None:
        super().adopt_report(report)
        self.frame_rate = report.get("frame_rate")
        text = math.prod(self._token_shape) * report["bytes_per_value"]
        self._token_bytes = TokenBytes(report["bytes_per_latent_token"], text)

    def plan(self, request: DiffusionRequest, read: ReadArray) -> DiffusionRequest:
        planned = super().plan(request, read)
        planned.plan = dataclasses.replace(planned.plan, rollout=plan_rollout(planned, self._token_bytes))
        return planned

    def lay_out(self, call: Call) -> Layout:
        call.check_size(call.values)  # already here, because describing a huge request can be costly
        arguments = self.arguments(**{name: call.values[name] for name in self.arguments.__struct_fields__})
        _fold_lora_scale(call, arguments)
        branches = self.describe(call, arguments)
        if self.checkpoint.left_out:
            self._require_embeddings(branches)
        layout = lay_out_branches(branches, self.config.page_size, call.salt)
        layout.details = msgspec.structs.asdict(arguments)
        call.values |= layout.details
        return layout

    def _require_embeddings(self, branches: list[Branch]) -> None:
        for number, branch in enumerate(branches):
            if branch.prompt is not None and not branch.prompt.given:
                raise InvalidRequestError(
                    f"this engine was started without its {self.checkpoint.left_out[0]}, "
                    f"so the request needs {argument_prefix(number)}prompt_embeds"
                )

    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        names = self.input_names & {"prompt_embeds", "negative_prompt_embeds"}
        return dict.fromkeys(names, (1, _USUAL_PROMPT_TOKENS, *self._token_shape))

    @property
    def _token_shape(self) -> tuple[int, ...]:
        return (self.text_layers, self.text_width) if self.text_layers else (self.text_width,)

    def warmup_arguments(self) -> dict[str, Any]:
        small = {"height": 64, "width": 64, "max_sequence_length": 16}
        return {name: value for name, value in small.items() if name in self._annotations}

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return self.heads, ()

    def picture_readings(self, planned: DiffusionRequest) -> dict[tuple[str, int], Reading]:
        sampling = planned.sampling_params
        output_size = (sampling.height or 0, sampling.width or 0)
        uses: list[tuple[Picture, tuple[int, int] | None]] = []  # each with its size, or None if it is read whole
        readings: dict[tuple[str, int], Reading] = {}
        for branch in planned.plan.branches:
            segments = (*branch.segments, *(context.segment for context in branch.contexts), *branch.shown)
            uses += [(segment, segment.size) for segment in segments if isinstance(segment, Picture)]
            uses += [(keyframe, output_size) for keyframe in branch.target.keyframes]
            if repaint := branch.target.repaint:
                if repaint.crop_padding is not None:  # the crop is taken at full size
                    return {}
                uses.append((repaint.picture, repaint.picture.size or output_size))
                readings["mask_image", 0] = Reading(*output_size)

        needed_whole = set()
        for picture, size in uses:
            name = (picture.argument, picture.index)
            if size is None:
                needed_whole.add(name)
                continue
            reading = Reading(*size, picture.mode)
            if readings.setdefault(name, reading) != reading:
                needed_whole.add(name)
        return {name: reading for name, reading in readings.items() if name not in needed_whole}

    # Helpers for `describe`.

    def given_prompt(self, call: Call, branch: int, text: str | None) -> Prompt | None:
        """A branch's prompt if the caller passed its embedding. If not, there must be a `text` to encode."""
        name = f"{argument_prefix(branch)}prompt"
        embeds = call.tensor(f"{name}_embeds", 1, None, *self._token_shape)
        if embeds is None:
            if text is None:
                raise InvalidRequestError(f"give either {name} or {name}_embeds")
            return None
        if call.has(name) or (branch == 0 and text is not None):
            raise InvalidRequestError(f"give either {name} or {name}_embeds, not both")
        return Prompt(length=embeds.shape[1], given=True)

    def given_mask(self, call: Call, name: str, prompt: Prompt | None) -> np.ndarray:
        """Which tokens of a given embedding count: all, unless the caller passed the mask `name`."""
        if prompt is None:
            call.refuse_without(name.removesuffix("_mask"), name)
            return np.ones(0, bool)
        mask = call.tensor(name, 1, prompt.length)
        if mask is None:
            return np.ones(prompt.length, bool)
        if mask.cuda is not None or mask.dtype == "bfloat16":
            raise InvalidRequestError(f"{name} must be booleans or integers in host memory")
        return call.read(mask)[0] != 0

    def texts(self, call: Call, negative_prompt: str | None, guidance_scale: float, off_at: int) -> list[str | None]:
        """Each branch's text, for a pipeline whose negative prompt is empty unless given."""
        if guidance_scale > off_at:
            return [call.request.prompt, negative_prompt or ""]
        if unused := list(filter(call.has, ["guidance_scale_2", "negative_prompt", "negative_prompt_embeds"])):
            call.warn(f"guidance is off, so {unused[0]} has no effect: it needs a guidance_scale above {off_at}")
        return [call.request.prompt]

    def uses_true_cfg(self, call: Call, scale: float, negative_prompt: str | None) -> bool:
        """The rule of pipelines with a `true_cfg_scale`. A caller who gives only half of what it takes is warned."""
        has_negative = negative_prompt is not None or call.has("negative_prompt_embeds")
        if scale > 1 and has_negative:
            return True
        if (scale > 1 and call.has("true_cfg_scale")) or call.has("negative_prompt"):
            call.warn("guidance is off: it needs both true_cfg_scale above 1 and a negative_prompt")
        return False

    def impose_size(self, call: Call, arguments: Any, size: tuple[int, int], reason: str) -> None:
        """For a task whose pipeline goes by a picture's (height, width), whatever the caller asks for."""
        if (arguments.height or size[0], arguments.width or size[1]) != size:
            call.warn(f"{reason}, so the result is {size[1]}x{size[0]}")
        arguments.height, arguments.width = size

    def check_latents(self, call: Call, *shape: int) -> None:
        """`shape` is that of one output's starting latents, as the pipeline takes them."""
        call.tensor("latents", call.values["num_outputs_per_prompt"], *shape)

    def _check_for(self, name: str, annotation: Any) -> Check:
        if typing.get_origin(annotation) is Annotated:
            return annotation.__metadata__[0]
        if name in ("height", "width"):
            return checks.size(self.side_multiple)
        if name == "num_frames":
            return checks.size(self.frame_multiple, offset=1)
        if name == "timesteps":
            solver = self.checkpoint.config("scheduler") if self.checkpoint.has("scheduler") else {}
            last = solver.get("num_train_timesteps", 1000)
            return checks.list_of(checks.number(0, last), self.config.max_steps)
        if schedule := self.schedule_parameters(steps=1).get(name):
            return schedule.check
        kind = (*typing.get_args(annotation), annotation)[0]  # the X of `X | None`
        by_type: dict[type, Check] = {
            float: checks.number(),
            bool: checks.boolean,
            str: checks.text(self.config.max_prompt_chars),
        }
        if kind not in by_type:
            raise TypeError(f"{self.arguments.__name__}.{name} needs a check: declare it as Annotated[type, check]")
        return by_type[kind]


def unmasked_runs(mask: np.ndarray) -> list[range]:
    """The stretches of a given embedding that count."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _fold_lora_scale(call: Call, arguments: msgspec.Struct) -> None:
    """Pipelines take a further scale for all LoRAs among the options of their attention, and ignore the rest."""
    for name, options in msgspec.structs.asdict(arguments).items():
        if not name.endswith("attention_kwargs") or not options:
            continue
        for option, value in options.items():
            if option != "scale":
                call.warn(f"{option!r} in {name} has no effect")
            elif value is not None:
                scale = checks.number()(f"the scale in {name}", value)
                call.loras = tuple(dataclasses.replace(lora, scale=lora.scale * scale) for lora in call.loras)
        setattr(arguments, name, {})  # or a call with the result's settings would scale them again
