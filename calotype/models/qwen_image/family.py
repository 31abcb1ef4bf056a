"""Qwen-Image 2.1 around its transformer: encoders, token positions, noise and decoding."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from torch import Tensor, nn
from transformers import Qwen2VLImageProcessorPil

from calotype.models.batch import Segment
from calotype.models.family import NativeFamily
from calotype.models.flow import set_flow_timesteps
from calotype.models.layers import grid
from calotype.models.loading import Loader
from calotype.models.qwen_image import still_vae
from calotype.models.qwen_image.plan import SIDES, STRIDE
from calotype.models.qwen_image.transformer import QwenImageTransformer
from calotype.models.state import DiffusionRequestState


class QwenImage(NativeFamily):
    lora_loader = "QwenImageLoraLoaderMixin"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        transformer = self.transformers["transformer"] = loader.transformer(QwenImageTransformer)
        self.channels, self.prefix_is_clean = transformer.channels, transformer.prefix_is_clean
        self.solver = loader.solver()
        if loader.is_leader:
            self.text_encoder = loader.model("text_encoder").model  # without its language-model head
            self.text_encoder.language_model.norm = nn.Identity()  # the transformer reads the state before it
            self.vision_processor = Qwen2VLImageProcessorPil.from_pretrained(loader.checkpoint.path / "processor")
            self.vae = still_vae.specialise(loader.model("vae"))
            self.pictures = VaeImageProcessor(vae_scale_factor=STRIDE, vae_latent_channels=self.channels)

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        details = state.plan.details
        keys, given = details["reference_keys"], inputs.get("image", [])

        @functools.cache
        def reference(index: int) -> Image.Image:
            _, height, width = details["img_shapes"][index]
            picture = (given if isinstance(given, list) else [given])[index].convert("RGBA")
            return self.pictures.resize(picture, height=height * STRIDE, width=width * STRIDE)

        encoded: dict[str, Tensor] = {}
        for branch, text in enumerate(details["branches"]):
            name, stored = f"{SIDES[branch]}prompt_embeds", state.stored[branch]
            if text["ids"] is None:
                encoded |= self._given_embeds(name, inputs)
            elif stored < text["length"]:
                read = functools.partial(self._encode_text, text, lambda: [reference(i) for i in range(len(keys))])
                encoded[name] = self.cached((*text["ids"], *keys), read)
            end = 0
            for index, key in enumerate(keys):
                _, height, width = details["img_shapes"][index]
                end += text["runs"][index] + height * width
                if stored < end and f"reference{index}" not in encoded:
                    encoded[f"reference{index}"] = self.cached(key, lambda i=index: self._encode_picture(reference(i)))  # type: ignore[misc]
        return encoded

    def _given_embeds(self, name: str, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        embeds = torch.as_tensor(inputs[name])[0].to(self.device, self.dtype)
        if f"{name}_mask" not in inputs:
            return {name: embeds}
        mask = torch.as_tensor(inputs[f"{name}_mask"])[0].to(self.device) != 0
        return {name: embeds[mask], f"{name}_mask": mask}

    def _encode_text(self, text: dict[str, Any], references: Any) -> Tensor:
        """The encoder's state at every text token after the system message."""
        slot_id = self.text_encoder.config.image_token_id
        ids = torch.tensor(text["ids"])
        vision = {}
        if pictures := [_over_white(picture) for picture in references()]:
            vision = dict(self.vision_processor(images=pictures, return_tensors="pt").to(self.device))
            repeats = torch.ones_like(ids)
            repeats[ids == slot_id] = vision["image_grid_thw"].prod(1).cpu() // self.vision_processor.merge_size**2
            ids = ids.repeat_interleave(repeats)
        kept = (ids != slot_id).nonzero()[text["system_len"] :, 0].to(self.device)
        ids = ids[None].to(self.device)
        hidden = self.text_encoder(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            mm_token_type_ids=(ids == slot_id).long(),
            use_cache=False,
            **vision,
        ).last_hidden_state
        return hidden[0, kept]

    def _encode_picture(self, picture: Image.Image) -> Tensor:
        pixels = self.pictures.preprocess(picture).unsqueeze(2).to(self.device, self.dtype)
        latents = self.private_vae().encode(pixels).latent_dist.mode()[0].flatten(1).T
        mean, std = self._latent_statistics()
        return ((latents - mean) / std).contiguous()

    def _latent_statistics(self) -> tuple[Tensor, Tensor]:
        config = self.vae.config
        mean, std = torch.tensor([config.latents_mean, config.latents_std]).to(self.device, self.dtype)
        return mean, std

    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        _, height, width = state.plan.details["img_shapes"][-1]
        return torch.randn(self.channels, height * width, generator=generator, dtype=self.dtype).T

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        _, height, width = state.plan.details["img_shapes"][-1]
        config = solver.config
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        set_flow_timesteps(
            solver, state.sampling, config.base_shift + slope * (height * width - config.base_image_seq_len)
        )

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        assert state.sampling.true_cfg_scale is not None
        return state.sampling.true_cfg_scale

    def prefix_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        text, embeds = state.plan.details["branches"][branch], state.embeds(branch)
        time = (0.0 if self.prefix_is_clean else state.time,)
        runs = embeds.split(text["runs"]) if embeds is not None else [None] * len(text["runs"])
        segments = []
        for index, positions in enumerate(self._positions(state, branch)[:-1]):
            if index % 2:
                segments.append(Segment("image", state.encoded.get(f"reference{index // 2}"), positions, time, index))
            else:
                segments.append(Segment("text", runs[index // 2], positions, time, None))
        return segments

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        assert state.latents is not None
        target = Segment("image", state.latents[output], self._positions(state, branch)[-1], (state.time,), target=True)
        return [target] if state.plan.details["paged"] else [*self.prefix_segments(state, branch, output), target]

    def _positions(self, state: DiffusionRequestState, branch: int) -> list[Tensor]:
        """Text, picture, text, ..., target. Text counts on all axes; a picture is centred on one frame position."""
        if (key := f"positions{branch}") not in state.extra:
            details, start, positions = state.plan.details, 0, []
            text = details["branches"][branch]
            mask = state.negative_prompt_embeds_mask if branch else state.prompt_embeds_mask
            for run, (_, height, width) in zip(text["runs"], details["img_shapes"], strict=True):
                counted = torch.arange(run) if mask is None else mask.cpu().nonzero()[:, 0]
                positions.append((start + counted)[:, None].expand(-1, 3))
                start += run if mask is None else len(mask)  # masked tokens are dropped, but still take a position
                positions.append(grid(start, *(range(side // 2 - side, side // 2) for side in (height, width))))
                start += max(height, width)
            state.extra[key] = positions
        return state.extra[key]

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        mean, std = self._latent_statistics()
        latents = (latents * std + mean).transpose(1, 2).unflatten(2, state.plan.details["img_shapes"][-1])
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        return torch.cat([vae.decode(one, return_dict=False)[0][:, :, 0] for one in latents.split(1)])


def _over_white(picture: Image.Image) -> Image.Image:
    return Image.composite(picture.convert("RGB"), Image.new("RGB", picture.size, "white"), picture.getchannel("A"))
