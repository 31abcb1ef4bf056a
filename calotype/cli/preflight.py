"""Checks a request before the weights are downloaded or loaded, with the client's own checks and the engine's planner.

Whatever cannot be told here is left to the engine, so nothing is refused that the engine would accept.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from calotype.cli.outlines import planner_without_weights
from calotype.client.arguments import BulkyArguments
from calotype.client.base import BaseClient
from calotype.config import DiffusionConfig
from calotype.engine.intake import plan_request
from calotype.engine.model_info import model_info
from calotype.errors import CalotypeError, InvalidRequestError, QueueFullError
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.lora_files import is_on_hub, parse_entries
from calotype.inputs.planner import Planner
from calotype.ipc.messages import ModelInfo, Submit
from calotype.models.adapter.contract import OWN, Report
from calotype.models.adapter.source import Signature, find_call, stem_of
from calotype.models.registry import PLANNERS
from calotype.request import DiffusionRequest, DiffusionSamplingParams, Inputs


class Preflight(BaseClient):
    """A client that has a planner in place of an engine. It can check requests, and send none."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.defaults = planner.defaults
        self._info = model_info(planner, planner.config)

    @property
    def info(self) -> ModelInfo:
        return self._info

    def check(self, prompts: Sequence[str], arguments: Mapping[str, Any]) -> None:
        """Raise if the request would be refused with every prompt. One bad prompt does not stop the others."""
        if any(map(_names_a_pipe, arguments.values())):  # it can be read only once
            return
        submits, bulky = self._prepare([None], dict(arguments), events=True)
        if not self._planner.supports_step_execution:  # the adapter's checks of values need the loaded pipeline
            return
        inputs = self._export(bulky)
        if inputs is None:
            return
        refusals = []
        for prompt in prompts:
            try:
                plan_request(self._planner, self._request(prompt, submits[0], inputs))
                return
            except InvalidRequestError as error:
                refusals.append(error)
        raise refusals[0]

    def _export(self, bulky: BulkyArguments) -> Inputs | None:
        """None for inputs that are too large to decode without asking the engine for room."""
        if bulky.nbytes > self.info.config.max_held_mb * 2**20 // 2:
            return None
        try:
            return bulky.export()
        except QueueFullError:
            return None

    def _request(self, prompt: str, submit: Submit, inputs: Inputs) -> DiffusionRequest:
        arguments = dict(submit.arguments)
        priority = arguments.pop("priority", None) or 0
        # Planning would download a LoRA from the hub, which the engine does within its own deadline.
        loras = parse_entries(arguments.get("lora"), self.info.config.max_loras)
        arguments["lora"] = [lora._asdict() for lora in loras if not is_on_hub(lora.path)] or None
        sampling = DiffusionSamplingParams.from_arguments(arguments)
        return DiffusionRequest(submit.request_id, prompt, sampling, inputs, priority)


@contextlib.contextmanager
def open_preflight(config: DiffusionConfig) -> Iterator[Preflight | None]:
    """None if only the loaded model can tell what it takes."""
    with contextlib.ExitStack() as stack:
        logging.disable(logging.WARNING)  # the engine will give the same warnings
        stack.callback(logging.disable, logging.NOTSET)
        preflight = None
        # Of a checkpoint that cannot be opened, the engine says why, and before it loads anything.
        with contextlib.suppress(CalotypeError, OSError):
            if not _runs_other_code(config):
                planner, _ = stack.enter_context(planner_without_weights(config))
                if _learn_arguments(planner):
                    preflight = Preflight(planner)
        yield preflight


def _runs_other_code(config: DiffusionConfig) -> bool:
    """Whether a user's classes or the checkpoint's may decide what a request takes."""
    has_own_family = config.family not in (None, "diffusers", *PLANNERS)
    has_own_engine = config.engine_backend != "default" or config.diffusion_model_runner_cls is not None
    return has_own_family or has_own_engine or config.trust_remote_code


def _learn_arguments(planner: Planner) -> bool:
    """Whether the planner now knows the names of its arguments. A native one always does."""
    if planner.supports_step_execution:
        return True
    report = _report_from_source(planner.checkpoint)
    if report is None:
        return False
    planner.adopt_report(msgspec.to_builtins(report))
    return True


def _report_from_source(checkpoint: Checkpoint) -> Report | None:
    """It has every argument that the workers' report can have, and perhaps more."""
    own = None if checkpoint.is_modular else find_call(checkpoint.pipeline)
    if own is None:
        return None
    controls = [""]
    if checkpoint.controlnets:
        controls += ["ControlNet", "ControlNetUnion"]

    tasks = {OWN: own}
    stem = stem_of(checkpoint.pipeline)
    for control in controls:
        for task in ("", "Img2Img", "Inpaint", "Inpainting"):
            if sibling := find_call(f"{stem}{control}{task}Pipeline"):
                tasks[sibling.pipeline] = sibling
    return Report(
        {name: _with_supplied(signature, checkpoint) for name, signature in tasks.items()},
        side_multiple=1,
        usual_side=None,
        audio_tokens=1,
        can_tile=True,
        can_preview=True,
        gives_latents=True,
        why_no_lora=None,
        why_no_scheduler=None,
        may_pause=True,
        frame_rate=1,
        frame_multiple=1,
    )


def _with_supplied(signature: Signature, checkpoint: Checkpoint) -> Signature:
    """With the arguments that the adapter may carry out for a pipeline that lacks them."""
    supplied: dict[str, str] = {}
    if "image" in signature.types:
        supplied |= {"height": "int", "width": "int"}
    if checkpoint.has("guider"):
        supplied["guidance_scale"] = "float"
    if checkpoint.controlnets:
        supplied["control_image"] = "PipelineImageInput"
    if "ip_adapter_image" in signature.types:
        supplied["ip_adapter_scale"] = "float | list[Any] | dict"
    return dataclasses.replace(signature, types=supplied | signature.types)


def _names_a_pipe(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_names_a_pipe, value))
    return isinstance(value, str) and os.path.exists(value) and not (os.path.isfile(value) or os.path.isdir(value))
