"""Runs a diffusers pipeline's own `__call__`."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from calotype.errors import CalotypeError, GenerationError, InvalidRequestError, describe
from calotype.inputs import arguments as checks
from calotype.loader.components import Loader
from calotype.loader.lora.converter import Converter
from calotype.loader.solvers import requested_solver
from calotype.memory.shortage import is_out_of_memory
from calotype.models.adapter import hints, opening
from calotype.models.adapter.loras import PipelineLoRAs, needs_own_loader
from calotype.models.adapter.plan import OWN, PipelineCall
from calotype.models.adapter.progress import StepCounter
from calotype.models.adapter.source import Signature
from calotype.models.base.family import Decoded, WholeFamily, finite
from calotype.models.base.state import DiffusionRequestState
from calotype.request import LoRAFile

_USUAL_FPS = 16
_SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


class Row(NamedTuple):
    """One output of one request."""

    state: DiffusionRequestState
    seed: int
    inputs: dict[str, Any]


class DiffusersAdapter(WholeFamily):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._pipelines = opening.open_pipelines(loader)
        self._left_out = loader.checkpoint.left_out
        self._report = opening.describe_pipelines(self._pipelines)
        own = self._pipelines[OWN]
        self._own_loader = PipelineLoRAs(own) if needs_own_loader(own) else None
        components = self._pipelines[OWN].components
        self.parts = nn.ModuleDict({name: part for name, part in components.items() if isinstance(part, nn.Module)})
        if (decoder := dict(self.parts.named_modules()).get("vae.decoder")) is not None:
            decoder.register_forward_hook(_check_decoded)

    def report(self) -> dict[str, Any]:
        return dataclasses.asdict(self._report)

    def clear_caches(self) -> None:
        self.use_loras(())

    def lora_components(self) -> dict[str, nn.Module]:
        return dict(self.parts.items())

    def lora_converter(self) -> Converter | None:
        pipeline = self._pipelines[OWN]
        if not hasattr(pipeline, "lora_state_dict"):
            return None
        options = {"unet_config": self.parts["unet"].config} if "unet" in self.parts else {}
        return functools.partial(pipeline.lora_state_dict, **options)

    def use_loras(self, files: tuple[LoRAFile, ...]) -> list[str]:
        if self._own_loader is not None:
            return self._own_loader.activate(files)
        if {file.fingerprint for file in files} != {file.fingerprint for file in self.lora_cache.active}:
            self.lora_cache.clear()  # nothing here plans memory, so only the files in use are held
        return super().use_loras(files)

    def generate(
        self,
        states: Sequence[DiffusionRequestState],
        inputs: Sequence[Mapping[str, Any]],
        on_step: Callable[[int, int], None],
    ) -> list[Decoded]:
        """Each output gets a call of its own, unless batching was asked for: batches can change results."""
        first = states[0]
        signature = self._report.tasks[first.arguments(PipelineCall).task]
        calls: dict[Hashable, list[Row]] = {}
        for state, given in zip(states, inputs, strict=True):
            ready = {name: self._prepare_input(name, value, signature) for name, value in given.items()}
            for index, seed in enumerate(state.sampling.seeds):
                own = {"latents": ready["latents"][index, None]} if "latents" in ready else {}
                # A pipeline takes the latents of all its prompts or of none.
                key = (
                    [tensor.shape for tensor in own.values()]
                    if state.arguments(PipelineCall).may_batch
                    else [len(calls)]
                )
                calls.setdefault(tuple(key), []).append(Row(state, seed, ready | own))

        warnings = self.use_loras(self._scaled_loras(first))
        for state in states:
            state.warn(*warnings)
        counter = StepCounter(on_step, len(calls), first.sampling.num_steps)
        outputs: dict[DiffusionRequestState, list[Any]] = {state: [] for state in states}
        with self._vae_settings(tiling=bool(first.sampling.vae_tiling)):
            for rows in calls.values():
                for row, output in zip(rows, self._call(rows, signature, counter), strict=True):
                    outputs[row.state].append(output)
        stack: Any = torch.stack if isinstance(outputs[first][0], Tensor) else np.stack
        return [Decoded(signature.kind, stack(outputs[state]), self._rate(first, signature)) for state in states]

    def _scaled_loras(self, state: DiffusionRequestState) -> tuple[LoRAFile, ...]:
        """With the further scale among the attention's options, which a pipeline applies only to peft's layers."""
        scale = 1.0
        for name, options in state.arguments(PipelineCall).arguments.items():
            if self._own_loader is None and name.endswith("attention_kwargs") and options.get("scale") is not None:
                scale = checks.number()(f"the scale in {name}", options["scale"])
        return tuple(dataclasses.replace(file, scale=file.scale * scale) for file in state.loras)

    def _prepare_input(self, name: str, value: Any, signature: Signature) -> Any:
        if isinstance(value, list):
            return [self._prepare_input(name, item, signature) for item in value]
        if isinstance(value, Image.Image):  # some pipelines would take four channels for latents
            return value.convert("RGB") if signature.color_format == "RGB" else value
        if "Image" in signature.types[name] or "ndarray" in signature.types[name]:
            return value
        tensor = torch.as_tensor(value)
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def _call(self, rows: list[Row], signature: Signature, counter: StepCounter) -> Any:
        call = rows[0].state.arguments(PipelineCall)
        output_type = rows[0].state.sampling.output_type
        pipeline = copy.copy(self._pipelines[call.task])  # so that a call that is cut short leaves nothing behind
        if "scheduler" in pipeline.components:
            pipeline.scheduler = requested_solver(
                pipeline.scheduler, call.scheduler, call.flow_shift, rows[0].state.warn, is_native=False
            )
            if call.flow_shift is not None:
                _ignore_mu(pipeline.scheduler)
        arguments = {
            name: tuple(value) if isinstance(value, list) and hints.is_tuple(signature.types[name]) else value
            for name, value in copy.deepcopy(call.arguments).items()
        }
        arguments |= call.texts | rows[0].inputs
        generators = [torch.Generator("cpu").manual_seed(row.seed) for row in rows]
        if len(rows) > 1:
            arguments |= {name: [row.state.arguments(PipelineCall).texts[name] for row in rows] for name in call.texts}
            arguments |= {name: torch.cat([row.inputs[name] for row in rows]) for name in rows[0].inputs}
        # Arrays show a NaN that 8-bit pictures would hide, but a crop can only be pasted back into a picture.
        pastes = arguments.get("padding_mask_crop") is not None
        engine_arguments = {
            "generator": generators if len(rows) > 1 else generators[0],
            "seed": rows[0].seed,
            "output_type": "np" if output_type == "pil" and not pastes else output_type,
            "return_dict": True,
            "callback_steps": 1,
            signature.outputs_argument: 1,
        }
        arguments |= {name: value for name, value in engine_arguments.items() if name in signature.types}
        torch.manual_seed(rows[0].seed)  # for whatever a pipeline draws without its generator
        steps_before = counter.done
        try:
            result = pipeline(**arguments, **counter.attach(pipeline, signature))
        except ValueError as error:
            if counter.done > steps_before:
                raise
            raise InvalidRequestError(f"{signature.pipeline} refuses the request: {error}") from error
        except (AttributeError, TypeError, RuntimeError) as error:
            if isinstance(error, CalotypeError) or is_out_of_memory(error):
                raise
            # Only the pipeline knows whether it can read a prompt without an encoder, as SD 3 can without T5.
            if not self._left_out or arguments.get("prompt") is None or counter.done > steps_before:
                raise
            raise InvalidRequestError(
                f"this engine was started without its {self._left_out[0]}, so the request needs prompt_embeds "
                f"({describe(error)})"
            ) from error

        data = _media(result, signature, output_type)
        if len(data) != len(rows):
            raise InvalidRequestError(
                f"these inputs made {signature.pipeline} give {len(data)} outputs where {len(rows)} was due; "
                "send one request for each picture or embedding"
            )
        if output_type != "latent" and signature.kind != "audios" and not pastes:
            _check_size(data, arguments, signature)
        return data

    def _rate(self, state: DiffusionRequestState, signature: Signature) -> float | None:
        if signature.kind == "audios":
            return opening.sampling_rate(self._pipelines[OWN])
        if signature.kind == "images":
            return None
        settings = state.sampling.extra_args
        return settings.get("fps") or settings.get("frame_rate") or _USUAL_FPS

    @contextlib.contextmanager
    def _vae_settings(self, *, tiling: bool) -> Iterator[None]:
        vae: Any = dict(self.parts.items()).get("vae")
        if vae is None:
            yield
            return
        dtype = vae.dtype
        if tiling:
            vae.enable_tiling()
        try:
            yield
        finally:
            if tiling:
                vae.disable_tiling()
            if vae.dtype != dtype:  # SDXL widens its VAE to decode, and does not go back after a failure
                vae.to(dtype)


def _ignore_mu(scheduler: Any) -> None:
    """Pipelines pass the shift that they work out from the size, which some solvers refuse beside a fixed one."""
    set_timesteps = scheduler.set_timesteps

    @functools.wraps(set_timesteps)
    def without_mu(*arguments: Any, mu: float | None = None, **options: Any) -> None:
        set_timesteps(*arguments, **options)

    scheduler.set_timesteps = without_mu


def _check_decoded(decoder: nn.Module, inputs: Any, pixels: Any) -> None:
    """Clamping, watermarks and safety checkers would hide it afterwards."""
    if isinstance(pixels, Tensor):
        finite(pixels)


def _media(result: Any, signature: Signature, output_type: str | None) -> Any:
    """A pipeline's result as `Decoded` holds it."""
    if isinstance(result, Mapping) and any(np.any(result.get(flag, False)) for flag in _SAFETY_FLAGS):
        raise GenerationError("the checkpoint's safety checker blacked the picture out; try another prompt or seed")
    data = result.get(signature.output_field or "images") if isinstance(result, Mapping) else result[0]
    if data is None:
        raise GenerationError(f"{signature.pipeline} gives no pictures, video or audio")
    if isinstance(data, list) and isinstance(data[0], Tensor):
        data = torch.stack(data)
    if output_type in ("pt", "latent"):
        if not isinstance(data, Tensor):
            raise InvalidRequestError(f"{signature.pipeline} cannot give output_type={output_type!r}")
        return finite(data)
    array = data.float().cpu().numpy() if isinstance(data, Tensor) else np.asarray(data)
    if array.dtype == np.uint8:
        return array if output_type == "pil" else array.astype(np.float32) / 255
    finite(torch.from_numpy(array))
    return (array * 255).round().astype(np.uint8) if output_type == "pil" else array


def _check_size(data: Any, arguments: Mapping[str, Any], signature: Signature) -> None:
    """Intake knows the usual rules. This catches a pipeline that rounds by one of its own."""
    height, width = data.shape[-2:] if isinstance(data, Tensor) else data.shape[-3:-1]
    made = {"height": height, "width": width}
    if data.ndim == 5:
        made["num_frames"] = data.shape[1]
    for name, length in made.items():
        if name in arguments and length % arguments[name]:  # a multiple is an upscaler's work
            raise InvalidRequestError(
                f"{signature.pipeline} turns {name}={arguments[name]} into {length}; ask for a size that it keeps"
            )
