"""FLUX.2 klein around its transformer: encoders, token positions, noise and decoding."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.models.batch import Segment
from calotype.models.family import NativeFamily
from calotype.models.flow import set_flow_timesteps
from calotype.models.flux2_klein.plan import SIDES, STRIDE, TEXT_LAYERS
from calotype.models.flux2_klein.transformer import KleinTransformer
from calotype.models.layers import grid
from calotype.models.loading import Loader
from calotype.models.state import DiffusionRequestState
from calotype.models.upsampling import DoublingConv

_PATCH = 2
_REFERENCE_SPACING = 10
"""How far apart pictures lie on the first RoPE axis, where the target is at 0."""


def _load_vae(loader: Loader) -> Any:
    vae = loader.model("vae")
    for block in vae.decoder.up_blocks:
        if block.upsamplers is not None:
            block.upsamplers[0] = DoublingConv(block.upsamplers[0].conv)
    # On a GPU, torch's group norm would undo this layout in every layer.
    return vae.to(memory_format=torch.channels_last) if loader.device.type == "cpu" else vae


class Klein(NativeFamily):
    """Both variants. They differ in where the references stand, which the plan says with "paged"."""

    lora_loader = "Flux2LoraLoaderMixin"

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        if loader.is_leader:  # first, so that the transformer can reuse the memory of the parts that are dropped
            self.text_encoder = loader.model("text_encoder").model  # without its language-model head
            if len(self.text_encoder.layers) > max(TEXT_LAYERS):
                del self.text_encoder.layers[max(TEXT_LAYERS) :]
                self.text_encoder.norm = nn.Identity()  # it belongs to the last layer's state alone
            self.vae = _load_vae(loader)
            self.pictures = Flux2ImageProcessor(vae_scale_factor=STRIDE)
        transformer = self.transformers["transformer"] = loader.transformer(KleinTransformer)
        self.channels = transformer.channels
        self.solver = loader.solver()

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        details, encoded = state.plan.details, {}
        layers = tuple(state.sampling.extra_args["text_encoder_out_layers"])
        for side, text in zip(SIDES, details["texts"], strict=False):
            name = f"{side}prompt_embeds"
            if text["ids"] is None:
                encoded[name] = torch.as_tensor(inputs[name])[0].to(self.device, self.dtype)
            else:
                key = (layers, text["start"], text["stop"], *text["ids"])
                encoded[name] = self.cached(key, functools.partial(self._encode_text, text, layers))
        given, end = inputs.get("image", []), 0
        for index, picture in enumerate(given if isinstance(given, list) else [given]):
            height, width = details["img_shapes"][index]
            end += height * width
            if state.stored[0] < end:
                read = functools.partial(self._encode_picture, picture, *details["reference_sizes"][index])
                encoded[f"reference{index}"] = self.cached(details["reference_keys"][index], read)
        return encoded

    def _encode_text(self, text: dict[str, Any], layers: tuple[int, ...]) -> Tensor:
        """Padding is encoded too, because the transformer attends to it."""
        ids = torch.tensor([text["ids"]], device=self.device)
        mask = torch.zeros_like(ids)
        mask[:, text["start"] : text["stop"]] = 1
        output = self.text_encoder(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[layer][0] for layer in layers], dim=1)

    def _encode_picture(self, picture: Image.Image, height: int, width: int) -> Tensor:
        picture = picture.resize((width, height), Image.Resampling.LANCZOS)
        pixels = self.pictures.preprocess(picture, height // STRIDE * STRIDE, width // STRIDE * STRIDE, "crop")
        latents = self.private_vae().encode(pixels.to(self.device, self.dtype)).latent_dist.mode()
        mean, std = self._latent_statistics()
        return ((F.pixel_unshuffle(latents, _PATCH)[0].flatten(1).T - mean) / std).contiguous()

    def _latent_statistics(self) -> tuple[Tensor, Tensor]:
        std = (self.vae.bn.running_var + self.vae.config.batch_norm_eps).sqrt()
        return self.vae.bn.running_mean.to(self.dtype), std.to(self.dtype)

    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        height, width = state.plan.details["img_shapes"][-1]
        return torch.randn(self.channels, height * width, generator=generator, dtype=self.dtype).T

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        height, width = state.plan.details["img_shapes"][-1]
        mu = compute_empirical_mu(height * width, state.plan.details["shift_steps"])
        set_flow_timesteps(solver, state.sampling, mu)

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        assert state.sampling.guidance_scale is not None
        return state.sampling.guidance_scale

    def prefix_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        return self._references(state, time=0.0, span=1)

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        assert state.latents is not None
        time, positions = state.time, self._positions(state)
        return [
            Segment("text", state.embeds(branch), positions["texts"][branch], (time,)),
            Segment("image", state.latents[output], positions["target"][0], (time,), target=True),
            *([] if state.plan.details["paged"] else self._references(state, time, span=0)),
        ]

    def _references(self, state: DiffusionRequestState, time: float, span: int) -> list[Segment]:
        return [
            Segment("image", state.encoded.get(f"reference{index}"), positions, (time,), span)
            for index, positions in enumerate(self._positions(state)["references"])
        ]

    def _positions(self, state: DiffusionRequestState) -> dict[str, list[Tensor]]:
        """The axes are picture, row, column and place in the text."""
        if "positions" not in state.extra:
            *references, target = state.plan.details["img_shapes"]
            pictures = [
                grid(number * _REFERENCE_SPACING, range(height), range(width), 0)
                for number, (height, width) in enumerate([target, *references])
            ]
            texts = [grid(0, 0, 0, range(text["length"])) for text in state.plan.details["texts"]]
            state.extra["positions"] = {"texts": texts, "target": pictures[:1], "references": pictures[1:]}
        return state.extra["positions"]

    def pack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return latents.flatten(2).transpose(1, 2).to(self.dtype).contiguous()

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        mean, std = self._latent_statistics()
        patches = (latents * std + mean).transpose(1, 2).unflatten(2, state.plan.details["img_shapes"][-1])
        return F.pixel_shuffle(patches, _PATCH)

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        vae = self.private_vae(tiling=bool(state.sampling.vae_tiling))
        return torch.cat(
            [vae.decode(one, return_dict=False)[0] for one in self.unpack_latents(state, latents).split(1)]
        )
