"""Plans requests for a pipeline that is known only by its signature."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.inputs import arguments as checks
from calotype.inputs.arguments import Check, Parameter
from calotype.inputs.call import Call, ReadArray
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.planner import Capabilities, Layout, Planner
from calotype.models.adapter import hints
from calotype.models.adapter.checks import (
    check_files,
    check_inputs,
    check_ip_adapters,
    is_video,
    settle_control_size,
    settle_controlnets,
)
from calotype.models.adapter.contract import OWN, PipelineCall, Report, selectors_of
from calotype.models.adapter.source import find_call
from calotype.outputs import frame_rate_of
from calotype.request import DiffusionRequest, Plan

_NATIVE_OPTIONS = (
    *("attention_backend", "load_format", "kv_cache_pages", "page_size"),
    *("encoder_cache_mb", "max_model_len", "fused_chains"),
)
_SET_BY_THE_ENGINE = ("prompt", "generator", "seed", "return_dict", "output_type")
_PIXELS_PER_TOKEN = 16 * 16
_FRAMES_PER_TOKEN = 4
_WARMUP_SIDE = 256
_USUAL_STEPS = 50  # for a pipeline that does not say, until its first step tells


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
        check_files(checkpoint, config)

    @classmethod
    def capabilities(cls, pipeline: str) -> Capabilities:
        able = Capabilities()
        if (call := find_call(pipeline)) is not None:
            able.supports_request_batch = call.can_batch
            able.supports_request_cancellation = call.reports_steps
            able.support_image_input = "image" in call.types
            able.support_audio_input = "audio" in call.types or "audio_latents" in call.types
            able.support_audio_output = call.kind == "audios"
            able.color_format = call.color_format
            able.dummy_run_num_frames = None if call.can_warm_up else 0
        return able

    def adopt_report(self, report: Mapping[str, Any]) -> None:
        self._report = msgspec.convert(report, Report)
        self._may_pause = self._report.may_pause and self.config.step_execution is None
        self._set_task(OWN)
        self.output_kind = self._call.kind
        self._name_pictures()
        self.warms_up = self._call.can_warm_up and not self.checkpoint.left_out
        if self.config.request_batching and not self._call.can_batch:
            raise InvalidRequestError(
                f"request_batching needs a pipeline that takes lists of prompts and generators, "
                f"and {self._call.pipeline} does not"
            )
        if self.config.max_paused_calls != DiffusionConfig.max_paused_calls and not self._may_pause:
            raise InvalidRequestError("max_paused_calls needs step_execution unset, and a runner that lets calls pause")
        super().adopt_report(report)
        self.color_format = self._call.color_format
        if self.output_kind == "frames":
            self.frame_rate = frame_rate_of(self.plain_defaults()) or self._report.frame_rate
            self.frame_multiple = self._report.frame_multiple

    def _name_pictures(self) -> None:
        """For the client, which reads the files."""
        calls = self._report.tasks.values()
        pictures = [(call, name) for call in calls for name in call.types if call.takes_pictures(name)]
        self.picture_names = frozenset(name for _, name in pictures)
        if self.output_kind == "frames":
            self.video_names = frozenset(name for call, name in pictures if call.takes_several(name)) - {"references"}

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

    def plain_defaults(self) -> dict[str, Any]:
        """Of all tasks, without the arguments that this pipeline has to refuse."""
        defaults: dict[str, Any] = {}
        for task in [*self._report.tasks, OWN]:
            defaults |= self._for_task(task)._settle({})
        refused = self._refusals()
        return {name: value for name, value in defaults.items() if name not in refused}

    def parameters(self) -> dict[str, Parameter]:
        plain = (name for name in self._types if name not in self.input_names)
        return {name: Parameter(self._check_for(name), self._call.defaults.get(name)) for name in plain}

    def _check_for(self, name: str) -> Check:
        config = self.config
        default = self._call.defaults.get(name)
        if name in ("height", "width"):
            is_binned = "use_resolution_binning" in self._types  # it makes a size of its own, and resizes that
            return checks.size(1 if is_binned else self._report.side_multiple)
        if name == self._call.frames_argument:  # each model rounds by a rule of its own
            return checks.size(1)
        if name == "decode_chunk_size":  # a wrong one would show only after the last step
            return checks.integer(1, 2**31)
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
        types = ["np", "pt"] if call.kind == "audios" else ["pil", "np", "pt"]
        if report.gives_latents:
            types.append("latent")
        usual = call.defaults.get("output_type")
        parameters = super().all_parameters()
        if self.checkpoint.has("scheduler"):  # an argument of the pipeline's own keeps its name
            parameters |= {name: own for name, own in self.solver_parameters().items() if name not in self._types}
        parameters["output_type"] = Parameter(checks.choice(*types), usual if usual in types else types[0])
        for name, reason in self._refusals().items():
            if name in parameters:
                parameters[name] = _only(parameters[name].default, f"is not available for {call.pipeline}: {reason}")
        return parameters

    def _refusals(self) -> dict[str, str]:
        """Why this pipeline lacks arguments that others take."""
        report = self._report
        reasons = {
            "quality": "it needs a native family",
            "preview_every": None if report.can_preview else "only its own code can decode its latents",
            "vae_tiling": None if report.can_tile else "it has no VAE that decodes in tiles",
            "lora": report.why_no_lora,
            "scheduler": report.why_no_scheduler,
        }
        return {name: reason for name, reason in reasons.items() if reason is not None}

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return 1, ()

    def warmup_arguments(self) -> dict[str, Any]:
        multiple = self._report.side_multiple
        side = math.ceil(min(self._report.usual_side or _WARMUP_SIDE, _WARMUP_SIDE) / multiple) * multiple
        return {} if self._call.kind == "audios" else {"height": side, "width": side}

    def plan(self, request: DiffusionRequest, read: ReadArray) -> DiffusionRequest:
        planner = self._for_task(self._report.task_for(request.inputs))
        planner._refuse_other_tasks_arguments(request)
        planned = Planner.plan(planner, request, read)

        call = PipelineCall(**planned.plan.details)
        planned.plan = planner._with_costs(planned, call)
        alone = None if call.may_batch else request.request_id
        shared = repr((sorted(call.arguments.items()), call.scheduler, call.flow_shift))
        tiling = planned.sampling_params.vae_tiling
        planned.batch_compatibility_key = (alone, shared, tiling, planned.plan.pauses, *sorted(call.texts))
        return planned

    def _refuse_other_tasks_arguments(self, request: DiffusionRequest) -> None:
        given = {name for name, value in request.sampling_params.arguments().items() if value is not None}
        for name in sorted((given | request.inputs.keys()) - set(self._task_names())):
            others = [task for task in self._report.tasks if name in self._for_task(task)._task_names()]
            if not others:
                continue
            when = f"without {' and '.join(sorted(selectors_of(self._task) - selectors_of(others[-1])))}"
            if missing := selectors_of(others[-1]) - request.inputs.keys():
                when = f"when {' and '.join(sorted(missing))} is given"
            raise InvalidRequestError(f"{self._call.pipeline} takes no {name}; it applies {when}")

    def _with_costs(self, request: DiffusionRequest, call: PipelineCall) -> Plan:
        sampling = request.sampling_params
        outputs = len(sampling.seeds)
        if not (self._may_pause and self._call.may_pause and request.use_step_execution):
            return dataclasses.replace(request.plan, step_tokens=call.tokens * outputs)
        steps = sampling.num_steps or _USUAL_STEPS
        if request.inputs and isinstance(strength := sampling.extra_args.get("strength"), float):
            steps = max(1, min(steps, math.ceil(steps * strength)))
        if call.may_batch:
            return dataclasses.replace(request.plan, step_tokens=call.tokens * outputs, pauses=steps)
        return dataclasses.replace(request.plan, step_tokens=call.tokens, pauses=steps * outputs)

    def lay_out(self, call: Call) -> Layout:
        request = call.request
        values = call.values
        signature = self._call
        self._check_present(call)
        if values.get("num_inference_steps") and not (values.get("sigmas") or values.get("timesteps")):
            self._check_for("num_inference_steps")("num_inference_steps", values["num_inference_steps"])
        check_inputs(call, signature)
        settle_controlnets(call, signature, len(self.checkpoint.controlnets))
        settle_control_size(call, signature, self._report.side_multiple)
        if not self.config.trust_remote_code or self.checkpoint.ip_adapters:  # such code may bring its own
            check_ip_adapters(call, len(self.checkpoint.ip_adapters))

        present = [name for name in self._types if values.get(name) is not None]
        changed = {name: values[name] for name in present if values[name] != signature.defaults.get(name)}
        texts = {name: changed.pop(name) for name in list(changed) if self._is_prompt(name)}
        if request.prompt is not None:
            texts["prompt"] = request.prompt
        # What a list of pictures or embeddings means differs by pipeline, so requests that bring some run alone.
        may_batch = self.config.request_batching and request.inputs.keys() <= {"latents"}
        solver = {name: values.get(name) for name in self.solver_parameters() if name not in self._types}
        return Layout(
            [], details=vars(PipelineCall(self._task, changed, texts, self._tokens(call), may_batch, **solver))
        )

    def _check_present(self, call: Call) -> None:
        request = call.request
        signature = self._call
        if request.prompt is not None and "prompt" not in signature.types:
            raise InvalidRequestError(f"{signature.pipeline} takes no prompt; leave it out")
        if request.sampling_params.step_index:
            raise InvalidRequestError(f"{signature.pipeline} keeps its own loop, so it cannot start at a later step")
        present = {name for name, value in {**call.values, "prompt": request.prompt}.items() if value is not None}
        required = [*signature.required]
        if "mask_image" in selectors_of(self._task):
            required.append("image")
        for name in required:
            if name in (*self._types, "prompt") and name not in present | request.inputs.keys():
                raise InvalidRequestError(f"{signature.pipeline} needs {name}")

    def _tokens(self, call: Call) -> int:
        """An estimate of one output's step, in the unit of the native families. It also holds the size to its limit."""
        values = call.values
        scales = (values.get("guidance_scale"), values.get("true_cfg_scale"))
        branches = 2 if any(isinstance(scale, float) and scale > 1 for scale in scales) else 1
        if self._call.kind == "audios":
            return branches * self._report.audio_tokens
        usual_height, usual_width = self._usual_size(call)
        height = values.get("height") or usual_height
        width = values.get("width") or usual_width
        videos = [len(call.request.handles(name)) for name in call.request.inputs if is_video(call, self._call, name)]
        frames = values.get(self._call.frames_argument) or max(videos, default=1)
        call.check_size({"height": height, "width": width, "num_frames": frames})
        return branches * math.ceil(frames / _FRAMES_PER_TOKEN) * math.ceil(height * width / _PIXELS_PER_TOKEN)

    def _usual_size(self, call: Call) -> tuple[int, ...]:
        """The height and width of a request that gives none."""
        handles = call.request.handles("control_image")
        if "height" not in self._types or "height" in self._call.supplied:
            handles = call.request.handles("image")
        if not handles:
            return (self._report.usual_side or _WARMUP_SIDE,) * 2
        shape = handles[0].shape
        return shape[:2] if handles[0].kind == "picture" else (1, 1, *shape)[-2:]


def _only(default: Any, complaint: str) -> Parameter:
    def check(name: str, value: Any) -> Any:
        if value != default:
            raise InvalidRequestError(f"{name}={value!r} {complaint}")
        return value

    return Parameter(check, default)
