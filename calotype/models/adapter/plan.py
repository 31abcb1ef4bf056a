"""Plans requests for a pipeline that is known only by its signature."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.arguments import Check, Parameter
from calotype.inputs.call import Call, ReadArray
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.planner import Capabilities, Layout, Planner
from calotype.inputs.weight_files import refuse_other_formats
from calotype.models.adapter import hints
from calotype.models.adapter.source import Signature, find_call
from calotype.request import DiffusionRequest

OWN = ""
"""The task of the checkpoint's own pipeline. Each of the others is named after the input that selects it."""

_NATIVE_OPTIONS = (
    *("attention_backend", "compile", "load_format", "kv_cache_pages", "page_size"),
    *("encoder_cache_mb", "max_model_len", "fused_chains"),
)
_SET_BY_THE_ENGINE = ("prompt", "generator", "seed", "return_dict", "output_type")
_PIXELS_PER_TOKEN = 16 * 16
_FRAMES_PER_TOKEN = 4
_WARMUP_SIDE = 256


@dataclass(frozen=True)
class Report:
    """What only the loaded pipeline can tell. A multiple of 1 and a `usual_side` of None mean unknown."""

    tasks: dict[str, Signature]
    side_multiple: int
    frame_multiple: int
    usual_side: int | None
    audio_tokens: int
    can_tile: bool
    why_no_lora: str | None


@dataclass(frozen=True)
class PipelineCall:
    """How to call the pipeline of `task`. `arguments` are those that differ from its defaults, but for the `texts`."""

    task: str
    arguments: dict[str, Any]
    texts: dict[str, str]
    tokens: int
    may_batch: bool
    scheduler: str | None = None
    flow_shift: float | None = None


class AdapterPlanner(Planner):
    """`plan` hands each request to a copy that is set to the request's task."""

    family = "calotype.models.adapter.family.DiffusersAdapter"
    supports_step_execution = False
    stores_kv = False
    per_row_fields: frozenset[str] = frozenset()

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        for name in _NATIVE_OPTIONS:
            if (value := getattr(config, name)) != getattr(DiffusionConfig, name):
                raise InvalidRequestError(
                    f"{name}={value!r} needs a native family, and {checkpoint.pipeline} runs through the diffusers "
                    "adapter; leave it unset"
                )
        if config.request_batch_max_wait_ms and not config.request_batching:
            raise InvalidRequestError("request_batch_max_wait_ms gathers batches, so it needs request_batching=True")
        _check_files(checkpoint, config)

    @classmethod
    def capabilities(cls, pipeline: str) -> Capabilities:
        able = Capabilities()
        if (call := find_call(pipeline)) is not None:
            able.supports_request_batch = call.can_batch
            able.supports_request_cancellation = call.callback is not None or call.has_progress_bar
            able.support_image_input = "image" in call.types
            able.support_audio_input = "audio" in call.types or "audio_latents" in call.types
            able.support_audio_output = call.kind == "audios"
            able.color_format = call.color_format
            able.dummy_run_num_frames = None if call.can_warm_up else 0
        return able

    def adopt_report(self, report: Mapping[str, Any]) -> None:
        self._report = msgspec.convert(report, Report)
        self._set_task(OWN)
        self.output_kind = self._call.kind
        self.warms_up = self._call.can_warm_up and not self.checkpoint.left_out
        if self.config.request_batching and not self._call.can_batch:
            raise InvalidRequestError(
                f"request_batching needs a pipeline that takes lists of prompts and generators, "
                f"and {self._call.pipeline} does not"
            )
        super().adopt_report(report)

    def _set_task(self, task: str) -> None:
        self._task = task
        self._call = self._report.tasks[task]
        self.outputs_argument = self._call.outputs_argument
        self._types = {
            name: annotation
            for name, annotation in self._call.types.items()
            if name not in (*_SET_BY_THE_ENGINE, self.outputs_argument) and "callback" not in name
        }
        for name in self._types:
            if name.endswith("sampling_rate"):  # Stable Audio calls it a tensor
                self._types[name] = "int"
        self.input_names = frozenset(name for name, text in self._types.items() if hints.is_bulky(name, text))

    def _for_task(self, task: str) -> Self:
        planner = copy.copy(self)
        planner._set_task(task)
        names = planner._task_names()
        planner.defaults = {name: value for name, value in self.defaults.items() if name in names}
        return planner

    def _task_names(self) -> list[str]:
        return super().argument_names()

    def argument_names(self) -> list[str]:
        return sorted({name for task in self._report.tasks for name in self._for_task(task)._task_names()})

    def parameters(self) -> dict[str, Parameter]:
        plain = (name for name in self._types if name not in self.input_names)
        return {name: Parameter(self._check_for(name), self._call.defaults.get(name)) for name in plain}

    def _check_for(self, name: str) -> Check:
        config = self.config
        default = self._call.defaults.get(name)
        if name in ("height", "width"):
            return checks.size(self._report.side_multiple)
        if name == "num_frames":  # most models want a multiple plus one, and their default shows which
            multiple = self._report.frame_multiple if default else 1
            return checks.size(multiple, (default or 0) % multiple)
        if name.endswith("num_inference_steps"):
            return checks.integer(1, config.max_steps, "max_steps")
        if name in ("sigmas", "timesteps"):
            return checks.list_of(hints.check_for("int | float", 0), config.max_steps)
        if self._is_prompt(name):
            return checks.text(config.max_prompt_chars)
        if isinstance(default, float) and not self._call.takes_list(name):
            return checks.number()
        return hints.check_for(self._types[name], config.max_prompt_chars)

    def _is_prompt(self, name: str) -> bool:
        """Whether it is a text of which the pipeline takes one for each prompt of a batch."""
        return name.removeprefix("negative_").rstrip("_0123456789") == "prompt" and self._call.takes_list(name)

    def all_parameters(self) -> dict[str, Parameter]:
        call = self._call
        report = self._report
        types = ("np", "pt", "latent") if call.kind == "audios" else ("pil", "np", "pt", "latent")
        usual = call.defaults.get("output_type")
        parameters = super().all_parameters()
        if self.checkpoint.has("scheduler"):  # an argument of the pipeline's own keeps its name
            parameters |= {name: own for name, own in self.solver_parameters().items() if name not in self._types}
        parameters["output_type"] = Parameter(checks.choice(*types), usual if usual in types else types[0])
        refusals = {
            "quality": "it needs a native family",
            "preview_every": "it needs a native family",
            "vae_tiling": None if report.can_tile else "it has no VAE that decodes in tiles",
            "lora": report.why_no_lora,
        }
        for name, reason in refusals.items():
            if reason is not None:
                parameters[name] = _only(parameters[name].default, f"is not available for {call.pipeline}: {reason}")
        return parameters

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return 1, ()

    def warmup_arguments(self) -> dict[str, Any]:
        multiple = self._report.side_multiple
        side = math.ceil(min(self._report.usual_side or _WARMUP_SIDE, _WARMUP_SIDE) / multiple) * multiple
        return {} if self._call.kind == "audios" else {"height": side, "width": side}

    def plan(self, request: DiffusionRequest, read: ReadArray) -> DiffusionRequest:
        task = next((name for name in self._report.tasks if name in request.inputs), OWN)
        planner = self._for_task(task)
        given = {name for name, value in request.sampling_params.arguments().items() if value is not None}
        for name in sorted((given | request.inputs.keys()) - set(planner._task_names())):
            if others := [other for other in self._report.tasks if name in self._for_task(other)._task_names()]:
                when = f"when {others[-1]} is given" if others[-1] else f"without {task}"
                raise InvalidRequestError(f"{planner._call.pipeline} takes no {name}; it applies {when}")
        planned = Planner.plan(planner, request, read)

        call = PipelineCall(**planned.plan.details)
        sampling = planned.sampling_params
        planned.plan = dataclasses.replace(planned.plan, step_tokens=call.tokens * len(sampling.seeds))
        alone = None if call.may_batch else request.request_id
        shared = repr((sorted(call.arguments.items()), call.scheduler, call.flow_shift))
        planned.batch_compatibility_key = (alone, shared, sampling.vae_tiling, *sorted(call.texts))
        return planned

    def lay_out(self, call: Call) -> Layout:
        request = call.request
        values = call.values
        signature = self._call
        if request.prompt is not None and "prompt" not in signature.types:
            raise InvalidRequestError(f"{signature.pipeline} takes no prompt; leave it out")
        if request.sampling_params.step_index:
            raise InvalidRequestError(f"{signature.pipeline} runs whole, so it cannot start at a later step")
        present = {name for name, value in {**values, "prompt": request.prompt}.items() if value is not None}
        required = signature.required if self._task == OWN else [*signature.required, "image"]
        for name in required:
            if name in (*self._types, "prompt") and name not in present | request.inputs.keys():
                raise InvalidRequestError(f"{signature.pipeline} needs {name}")
        if values.get("num_inference_steps") and not (values.get("sigmas") or values.get("timesteps")):
            self._check_for("num_inference_steps")("num_inference_steps", values["num_inference_steps"])
        self._check_inputs(call)

        changed = {n: values[n] for n in self._types if n in present and values[n] != signature.defaults.get(n)}
        texts = {name: changed.pop(name) for name in list(changed) if self._is_prompt(name)}
        if request.prompt is not None:
            texts["prompt"] = request.prompt
        # What a list of pictures or embeddings means differs by pipeline, so requests that bring some run alone.
        may_batch = self.config.request_batching and request.inputs.keys() <= {"latents"}
        solver = {name: values.get(name) for name in self.solver_parameters() if name not in self._types}
        return Layout(
            [], details=vars(PipelineCall(self._task, changed, texts, self._tokens(call), may_batch, **solver))
        )

    def _check_inputs(self, call: Call) -> None:
        for name in call.request.inputs:
            for handle in call.request.handles(name):
                if handle.kind != "picture":
                    continue
                if self._types[name] != "Any" and "Image" not in self._types[name]:
                    raise InvalidRequestError(f"{name} must be a tensor, not a picture")
                if not 0 < math.prod(handle.shape[:2]) <= self.config.max_input_pixels:
                    raise InvalidRequestError(f"{name} must have 1 to max_input_pixels={self.config.max_input_pixels}")
        if latents := call.request.handles("latents"):
            call.tensor("latents", call.values["num_outputs_per_prompt"], *[None] * (len(latents[0].shape) - 1))

    def _tokens(self, call: Call) -> int:
        """An estimate of one output's step, in the unit of the native families. It also holds the size to its limit."""
        values = call.values
        scales = (values.get("guidance_scale"), values.get("true_cfg_scale"))
        branches = 2 if any(isinstance(scale, float) and scale > 1 for scale in scales) else 1
        if self._call.kind == "audios":
            return branches * self._report.audio_tokens
        usual: tuple[int, ...] = (self._report.usual_side or _WARMUP_SIDE,) * 2
        if "height" not in values:  # the picture sets the size
            for handle in call.request.handles("image")[:1]:
                usual = handle.shape[:2] if handle.kind == "picture" else (1, 1, *handle.shape)[-2:]
        size = {"height": values.get("height") or usual[0], "width": values.get("width") or usual[1]}
        call.check_size(size)
        frames = math.ceil((values.get("num_frames") or 1) / _FRAMES_PER_TOKEN)
        return branches * frames * math.ceil(math.prod(size.values()) / _PIXELS_PER_TOKEN)


def _only(default: Any, complaint: str) -> Parameter:
    def check(name: str, value: Any) -> Any:
        if value != default:
            raise InvalidRequestError(f"{name}={value!r} {complaint}")
        return value

    return Parameter(check, default)


def _check_files(checkpoint: Checkpoint, config: DiffusionConfig) -> None:
    """Refuse, before any worker starts, what is missing and what would run the checkpoint's own code."""
    named = checkpoint.index["_class_name"]
    code = [checkpoint.path / f"{named[0]}.py"] if isinstance(named, list) and named else []
    for component, entry in checkpoint.index.items():
        if component.startswith("_") or not checkpoint.has(component) or not all(isinstance(s, str) for s in entry):
            continue
        if component in checkpoint.left_out:
            continue
        folder = checkpoint.locate(component)
        if not folder.is_dir():
            raise InvalidRequestError(f"{folder} is missing; download the whole checkpoint again")
        if not checkpoint.single_file(component):
            refuse_other_formats(os.listdir(folder), folder)
        code += [path for path in [folder / f"{entry[0]}.py"] if path.is_file()]
    if code and not config.trust_remote_code:
        raise InvalidRequestError(
            f"this checkpoint needs to run its own code, {code[0]}; read it, and if you trust it pass "
            "trust_remote_code=True"
        )
