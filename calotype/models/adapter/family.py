"""Runs a diffusers pipeline's own `__call__`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from calotype.inputs import arguments as checks
from calotype.inputs.attachments import CONTROLNET, IMAGE_ENCODER
from calotype.loader.components import Loader
from calotype.loader.lora.converter import Converter
from calotype.models.adapter.calling import Row, prepare_inputs
from calotype.models.adapter.contract import PipelineCall
from calotype.models.adapter.describing import describe_tasks, frame_rate, sampling_rate
from calotype.models.adapter.ip_adapters import IPAdapters
from calotype.models.adapter.loras import PipelineLoRAs, needs_own_loader
from calotype.models.adapter.opening import open_pipeline
from calotype.models.adapter.progress import StepCounter
from calotype.models.adapter.results import Output, stack
from calotype.models.adapter.run import PipelineRun
from calotype.models.adapter.shared import Needs, SharedModels
from calotype.models.adapter.source import Signature
from calotype.models.adapter.tasks import find_tasks
from calotype.models.base.family import Decoded, WholeFamily, finite
from calotype.models.base.state import DiffusionRequestState
from calotype.outputs import frame_rate_of
from calotype.request import LoRAFile


class DiffusersAdapter(WholeFamily):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._own, controlnet = open_pipeline(loader)
        ip_adapters = IPAdapters(loader, self._own) if loader.checkpoint.ip_adapters else None
        self._tasks = find_tasks(self._own, controlnet)
        self._report = describe_tasks(self._tasks, ip_adapters.usual_scale if ip_adapters else None, loader.may_pause)
        self._left_out = loader.checkpoint.left_out
        self._own_loader = PipelineLoRAs(self._own) if needs_own_loader(self._own) else None
        self._stepping: PipelineRun | None = None  # the call whose `on_step` is running

        components = self._own.components | ({CONTROLNET: controlnet} if controlnet else {})
        parts = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
        self.parts = nn.ModuleDict(parts)
        self._models = SharedModels(parts, self.device, self.lora_cache, self.use_loras, ip_adapters)
        if loader.config.compile:
            self._models.compile_blocks()
        if (decoder := dict(self.parts.named_modules()).get("vae.decoder")) is not None:
            decoder.register_forward_hook(_check_decoded)

    def report(self) -> dict[str, Any]:
        return dataclasses.asdict(self._report)

    def clear_caches(self) -> None:
        self._models.rest()

    # LoRAs.

    def lora_components(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self.parts.items() if name not in (CONTROLNET, IMAGE_ENCODER)}

    def lora_converter(self) -> Converter | None:
        if not hasattr(self._own, "lora_state_dict"):
            return None
        options = {"unet_config": self.parts["unet"].config} if "unet" in self.parts else {}
        return functools.partial(self._own.lora_state_dict, **options)

    def use_loras(self, files: tuple[LoRAFile, ...]) -> list[str]:
        if self._own_loader is not None:
            return self._own_loader.activate(files)
        return super().use_loras(files)

    def _scaled_loras(self, state: DiffusionRequestState) -> tuple[LoRAFile, ...]:
        """With the further scale among the attention's options, which a pipeline applies only to peft's layers."""
        scale = 1.0
        for name, options in state.arguments(PipelineCall).arguments.items():
            if self._own_loader is None and name.endswith("attention_kwargs") and options.get("scale") is not None:
                scale = checks.number()(f"the scale in {name}", options["scale"])
        return tuple(dataclasses.replace(file, scale=file.scale * scale) for file in state.loras)

    # Requests.

    def generate(
        self,
        states: Sequence[DiffusionRequestState],
        inputs: Sequence[Mapping[str, Any]],
        on_step: Callable[[int, int], None],
    ) -> list[Decoded]:
        first = states[0]
        task = first.arguments(PipelineCall).task
        signature = self._report.tasks[task]
        batches = self._batches(states, inputs, signature)
        needs = Needs(self._scaled_loras(first), bool(first.sampling.vae_tiling), _ip_adapter_scale(first, inputs[0]))
        counter = StepCounter(len(batches), first.sampling.num_steps)
        outputs: dict[DiffusionRequestState, list[Output]] = {state: [] for state in states}
        with self._models.in_use(needs):
            for rows in batches:
                run = PipelineRun(self._tasks[task].pipeline, signature, self._models, needs, counter, rows)
                made = run.run(functools.partial(self._on_step, run, on_step), self._left_out)
                for row, output in zip(rows, made, strict=True):
                    outputs[row.state].append(output)
        return [self._decoded(state, outputs[state], signature) for state in states]

    def _batches(
        self, states: Sequence[DiffusionRequestState], inputs: Sequence[Mapping[str, Any]], signature: Signature
    ) -> list[list[Row]]:
        """Each output gets a call of its own, unless batching was asked for: batches can change results."""
        batches: dict[Hashable, list[Row]] = {}
        for state, given in zip(states, inputs, strict=True):
            call = state.arguments(PipelineCall)
            ready = prepare_inputs(given, signature, call, self.device, self.dtype)
            for index, seed in enumerate(state.sampling.seeds):
                own = {"latents": ready["latents"][index, None]} if "latents" in ready else {}
                # A pipeline takes the latents of all its prompts or of none.
                key = tuple(tensor.shape for tensor in own.values()) if call.may_batch else len(batches)
                batches.setdefault(key, []).append(Row(state, seed, ready | own))
        return list(batches.values())

    def _on_step(self, run: PipelineRun, on_step: Callable[[int, int], None], done: int, total: int) -> None:
        self._stepping = run
        try:
            on_step(done, total)
        finally:
            self._stepping = None

    def may_pause(self) -> bool:
        return self._stepping is not None and self._stepping.may_pause

    def preview(self, state: DiffusionRequestState) -> Tensor | None:
        return None if self._stepping is None else self._stepping.preview(state)

    def _decoded(self, state: DiffusionRequestState, outputs: list[Output], signature: Signature) -> Decoded:
        data = stack([output.data for output in outputs])
        extras = {name: stack([output.extras[name] for output in outputs]) for name in outputs[0].extras}
        decoded = Decoded(signature.kind, data, self._rate(state, signature), extras=extras)
        if outputs[0].sound is None:
            return decoded
        sound = stack([output.sound for output in outputs])
        return dataclasses.replace(decoded, sound=sound, sound_rate=sampling_rate(self._own))

    def _rate(self, state: DiffusionRequestState, signature: Signature) -> float | None:
        if signature.kind == "audios":
            return sampling_rate(self._own)
        if signature.kind == "images":
            return None
        settings = state.sampling.extra_args
        return frame_rate_of(settings) or frame_rate(self._own)


def _ip_adapter_scale(state: DiffusionRequestState, inputs: Mapping[str, Any]) -> Any:
    """None for a request that has no use for the IP-Adapters."""
    is_used = any("ip_adapter" in name for name in inputs)
    return state.sampling.extra_args.get("ip_adapter_scale") if is_used else None


def _check_decoded(decoder: nn.Module, inputs: Any, pixels: Any) -> None:
    """Clamping, watermarks and safety checkers would hide it afterwards."""
    if isinstance(pixels, Tensor):
        finite(pixels)
