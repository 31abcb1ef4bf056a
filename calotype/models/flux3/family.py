"""FLUX 3 around its transformer: the text encoder, and the times of its three streams."""

from typing import Any

import torch
from diffusers.schedulers.scheduling_flow_match_euler_discrete import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.modular import HAS_UPSAMPLER
from calotype.layers.positions import unpatchify
from calotype.loader.components import Loader
from calotype.loader.solvers import without_waits
from calotype.models.base.encoders import ids_and_mask, joined_states, keep_layers, run_encoder
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.flux2_klein.family import load_autoencoder
from calotype.models.flux3.plan import TEXT_LAYERS, Flux3Config
from calotype.models.flux3.transformer import STREAMS, Flux3Transformer
from calotype.segments import Prompt, SegmentSpec

_SHIFT = 6.93


class Flux3(SegmentFamily):
    tiles_pictures = True
    lora_loader = "Flux3LoraLoaderMixin"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        if HAS_UPSAMPLER in loader.checkpoint.index:
            loader.warn("the checkpoint's prompt_upsampler is not loaded, so prompts are read as they are given")
        if loader.wants("text_encoder"):
            self.text_encoder = keep_layers(loader.model("text_encoder").model.language_model, max(TEXT_LAYERS))
        if loader.is_leader:
            self.autoencoder = load_autoencoder(loader)
        self.channels = self.load_transformer(loader, Flux3Transformer, Flux3Config).in_channels

    def load_solver(self, loader: Loader) -> Any:
        """The pipeline makes its own, unless the checkpoint has one."""
        if loader.checkpoint.has("scheduler"):
            return loader.solver()
        return without_waits(FlowMatchEulerDiscreteScheduler)(shift=_SHIFT)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """The transformer attends to the padding, all of which the encoder places at position 1."""

        def encode(ids: Tensor, mask: Tensor) -> Tensor:
            positions = torch.arange(prompt.length, device=self.device).where(mask > 0, 1)
            return joined_states(self.text_encoder, prompt.layers, ids, mask, position_ids=positions)

        return run_encoder(self, prompt.layers, encode, *ids_and_mask(prompt))

    def noise_dtype(self, state: DiffusionRequestState) -> torch.dtype:
        return torch.float32

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        if not state.sampling.timesteps:
            super().set_timesteps(state, solver)
        elif isinstance(solver, FlowMatchEulerDiscreteScheduler):
            solver.set_timesteps(timesteps=state.sampling.timesteps)
        else:
            raise InvalidRequestError(f"{type(solver).__name__} takes no timesteps; give num_inference_steps instead")

    def times(self, state: DiffusionRequestState, segment: SegmentSpec) -> tuple[float, ...]:
        following = state.scheduler.timesteps[state.step_index + 1 :]
        goal = float(following[0]) if len(following) else 0.0
        return *super().times(state, segment), goal, list(STREAMS).index(segment.stream)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return unpatchify(latents, state.first_branch.target.shape, self.patch)
