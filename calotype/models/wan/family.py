"""Wan around its transformers: the text encoder and the choice of expert."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.layers.positions import unpatchify
from calotype.loader.components import Loader
from calotype.loader.lora.experts import expert_named
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import last_states
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.wan.plan import EARLY, LATE, VaeConfig, WanConfig, WanIndex, experts
from calotype.models.wan.transformer import WanTransformer
from calotype.segments import Prompt


class Wan(SegmentFamily):
    """`expand_timesteps` needs no code: from text alone, it gives every token the same timestep."""

    output_kind = "frames"
    latent_dtype: torch.dtype | None = torch.float32
    transformer_class: Callable[..., WanTransformer] = WanTransformer
    config_class: type[WanConfig] = WanConfig

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        for expert in experts(loader.checkpoint):
            build = functools.partial(self.transformer_class, expert=expert)
            config = self.load_transformer(loader, build, self.config_class, expert)
            file = loader.checkpoint.single_file(expert)
            if file and loader.checkpoint.has(LATE) and expert_named(file.stem) not in (None, expert):
                loader.warn(f"{file} is given as the {expert}, and by its name it is the other expert")
        self.channels = config.latent_channels
        self.patch = config.patch_size
        index = loader.checkpoint.settings(WanIndex)
        self.boundary = (index.boundary_ratio or 0) * self.solver.config.num_train_timesteps
        self.frame_rate = 24 if index.expand_timesteps else 16  # the former marks Wan 2.2's 5B model
        if loader.wants("text_encoder"):
            self.tokenizer = loader.tokenizer("tokenizer")
            self.text_encoder = loader.model("text_encoder")
        if loader.is_leader:
            stride = loader.checkpoint.settings(VaeConfig, "vae").scale_factor_spatial * self.patch[2]
            self.autoencoder = Autoencoder(loader.model("vae", torch.float32), self.patch, stride)

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """Without padding, which the encoder would mask."""
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean  # slow to import, and only the leader needs it

        ids = self.tokenizer.encode(prompt_clean(prompt.text), max_length=prompt.length, truncation=True)
        return last_states(self, self.text_encoder, ids).to(self.dtype)

    def expert(self, state: DiffusionRequestState) -> str:
        return self._expert_at(state.time)

    def _expert_at(self, time: float) -> str:
        return EARLY if time >= self.boundary else LATE

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        if self.expert(state) == LATE and state.sampling.guidance_scale_2 is not None:
            return state.sampling.guidance_scale_2
        return super().guidance_scale(state)

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        solver.set_timesteps(state.sampling.num_steps)
        for time in solver.timesteps.tolist():
            if (expert := self._expert_at(time)) not in self.transformers:
                raise InvalidRequestError(
                    f"by its boundary_ratio, timestep {time:g} goes to the checkpoint's {expert}, which it lacks"
                )

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """Any whole number of frames."""
        return unpatchify(latents, (-1, *state.first_branch.target.shape[1:]), self.patch)

    latents_between_steps = unpack_latents  # without what subclasses add to a result
