"""Wan around its transformers: the text encoder, patches, the choice of expert and decoding."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from calotype.errors import InvalidRequestError
from calotype.models.batch import Segment
from calotype.models.family import NativeFamily
from calotype.models.layers import grid
from calotype.models.loading import Loader
from calotype.models.state import DiffusionRequestState
from calotype.models.wan.plan import EARLY, LATE, SIDES, experts, text_context_id
from calotype.models.wan.transformer import WanTransformer


class Wan(NativeFamily):
    """`expand_timesteps` needs no code: from text alone, it gives every token the same timestep."""

    lora_loader = "WanLoraLoaderMixin"
    output_kind = "frames"
    transformer_class = WanTransformer

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        index = loader.checkpoint.index
        for expert in experts(loader.checkpoint):
            transformer = loader.transformer(functools.partial(self.transformer_class, expert=expert), expert)
            self.transformers[expert], self.patch = transformer, transformer.patch
        self.solver = loader.solver()
        self.boundary = (index.get("boundary_ratio") or 0) * self.solver.config.num_train_timesteps
        self.frame_rate = 24 if index.get("expand_timesteps") else 16  # the former marks Wan 2.2's 5B model
        if loader.is_leader:
            self.tokenizer = _load_tokenizer(loader)
            self.text_encoder = loader.model("text_encoder")
            self.vae = loader.model("vae", torch.float32)

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        encoded = {}
        for branch, entry in enumerate(state.plan.details["texts"]):
            name, text, length = f"{SIDES[branch]}prompt_embeds", entry["text"], entry["length"]
            if text is None:
                encoded[name] = torch.as_tensor(inputs[name])[0].to(self.device, self.dtype)
            elif any(state.stored[text_context_id(expert, branch)] < length for expert in self.transformers):
                embeds = self.cached((text, length), functools.partial(self._encode_text, text, length))
                encoded[name] = F.pad(embeds, (0, 0, 0, length - len(embeds)))  # the transformer reads padding too
        return encoded

    def _encode_text(self, text: str, max_length: int) -> Tensor:
        """Without padding, which the encoder would mask."""
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean  # slow to import, and only the leader needs it

        ids = self.tokenizer(prompt_clean(text), max_length=max_length, truncation=True, return_tensors="pt").input_ids
        return self.text_encoder(ids.to(self.device)).last_hidden_state[0].to(self.dtype)

    def context_features(self, state: DiffusionRequestState, context_id: str) -> tuple[str, Tensor]:
        owners = {
            text_context_id(expert, branch): (expert, branch) for expert in self.transformers for branch in (0, 1)
        }
        expert, branch = owners[context_id]
        embeds = state.embeds(branch)
        assert embeds is not None
        return expert, embeds

    def context_id(self, state: DiffusionRequestState, branch: int) -> str:
        return text_context_id(self.expert(state), branch)

    def expert(self, state: DiffusionRequestState) -> str:
        return self._expert_at(state.time)

    def _expert_at(self, time: float) -> str:
        return EARLY if time >= self.boundary else LATE

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        scale = state.sampling.guidance_scale if self.expert(state) == EARLY else state.sampling.guidance_scale_2
        assert scale is not None
        return scale

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        solver.set_timesteps(state.sampling.num_steps)
        for time in solver.timesteps.tolist():
            if (expert := self._expert_at(time)) not in self.transformers:
                raise InvalidRequestError(
                    f"by its boundary_ratio, timestep {time:g} goes to the checkpoint's {expert}, which it lacks"
                )

    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        shape = state.plan.details["latent_shape"]
        return self.pack_latents(state, torch.randn(1, *shape, generator=generator, dtype=torch.float32))[0]

    def pack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return patchify(latents.float(), self.patch)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """Any whole number of frames."""
        _, rows, columns = state.plan.details["img_shapes"][0]
        patches = latents.unflatten(2, (-1, *self.patch)).unflatten(1, (-1, rows, columns))
        return patches.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(6, 7).flatten(4, 5).flatten(2, 3)

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        assert state.latents is not None
        if "positions" not in state.extra:
            state.extra["positions"] = grid(*map(range, state.plan.details["img_shapes"][0]))
        features = state.latents[output].to(self.dtype)
        return [Segment("video", features, state.extra["positions"], (state.time,), target=True)]

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        return self._to_pixels(vae, self.unpack_latents(state, latents))

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """The VAE is causal, so the first frame needs no other."""
        _, rows, columns = state.plan.details["img_shapes"][0]
        return super().preview(state, latents[:, : rows * columns], prediction[:, : rows * columns])

    def _to_pixels(self, vae: Any, video: Tensor) -> Tensor:
        mean, std = self._latent_statistics()
        return torch.cat([vae.decode(one * std + mean, return_dict=False)[0] for one in video.float().split(1)])

    def _latent_statistics(self) -> tuple[Tensor, Tensor]:
        config = self.vae.config
        mean, std = torch.tensor([config.latents_mean, config.latents_std], device=self.device)[..., None, None, None]
        return mean, std


def patchify(video: Tensor, patch: Sequence[int]) -> Tensor:
    """[n, channels, frames, height, width] as [n, tokens, features]. As in a convolution, a ragged edge is lost."""
    for axis, size in enumerate(patch, start=2):
        video = video.unfold(axis, size, size)
    return video.movedim(1, 4).flatten(4).flatten(1, 3)


def _load_tokenizer(loader: Loader) -> Any:
    """The stock class, since it rebuilds parts of `tokenizer.json` in its own way."""
    stock, folder = loader.stock_class("tokenizer"), loader.checkpoint.path / "tokenizer"
    try:
        return stock.from_pretrained(folder)
    except Exception as error:  # the libraries raise nothing more specific
        raise InvalidRequestError(f"{folder} is damaged ({error}); download it again") from error
