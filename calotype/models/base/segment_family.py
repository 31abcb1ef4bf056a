"""A family whose planner describes requests as segments. Nearly all of `NativeFamily` follows from them."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from calotype.errors import InvalidRequestError
from calotype.layers.batch import Segment
from calotype.layers.positions import patchify, positions_of
from calotype.layers.transformer import Transformer
from calotype.loader.components import Loader
from calotype.loader.solvers import requested_solver, set_flow_timesteps, shift_by_tokens
from calotype.loader.weights import Weights
from calotype.memory.convoy import run_in_convoy
from calotype.models.base.autoencoder import Autoencoder, private_copy
from calotype.models.base.family import Decoded, NativeFamily
from calotype.models.base.pictures import InputPictures, paste_back
from calotype.models.base.precomputed import SCHEDULE, modulate_schedule, refine_streams, schedule_times
from calotype.models.base.repaint import SOURCE, encode_repaint, keep_unmasked, noised_source
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.segments import Grid, Picture, Prompt, SegmentSpec, Source, Target, Text, argument_prefix

_MOST_IN_ONE_VISIT = 10
_SCHEDULES_PER_ENCODER_CACHE = 4  # one is as large as all the prompts together, so they are kept apart, on the host
_RETURNED_EMBEDDINGS = (
    "prompt_embeds",
    "negative_prompt_embeds",
    "pooled_prompt_embeds",
    "negative_pooled_prompt_embeds",
)

C = TypeVar("C")


class SegmentFamily(NativeFamily):
    """A subclass loads its models, sets `channels` and implements `encode_text`.

    On the leader it also sets `autoencoder`.
    """

    channels: int
    """Of the noise, which is drawn as [channels, *sides] and cut into tokens by `patch`."""
    patch: tuple[int, ...] = (1, 1)
    latent_dtype: torch.dtype | None = None
    """That of the noise and the solver, if not the model's."""
    solvers_space_flow_sigmas = False
    """Whether a solver with `use_flow_sigmas` spaces its own steps, where others get evenly spaced sigmas."""
    tiles_pictures = False
    """Whether `vae_tiling` applies to encoding too. It must not for a family that stores its pictures' K/V."""
    autoencoder: Autoencoder

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.solver = self.load_solver(loader)
        capacity = _SCHEDULES_PER_ENCODER_CACHE * self._encodings.maxsize
        self._schedules: LRUCache[Hashable, Tensor] = LRUCache(capacity, lambda tensor: tensor.nbytes)

    def load_solver(self, loader: Loader) -> Any:
        return loader.solver()

    def load_transformer(
        self,
        loader: Loader,
        build: Callable[[Weights, C], Transformer],
        config_class: type[C],
        name: str = "transformer",
    ) -> C:
        """Build the component `name` from its weights and its config. Returns the config."""
        config = loader.checkpoint.settings(config_class, name)
        with loader.weights(name) as weights:
            self.transformers[name] = build(weights, config)
        if not loader.is_leader:
            self[name].leave_precomputing_to_leader()
        return config

    def report(self) -> dict[str, Any]:
        token = self.channels * math.prod(self.patch) * (self.latent_dtype or self.dtype).itemsize
        return {"bytes_per_latent_token": token, "bytes_per_value": self.dtype.itemsize, "frame_rate": self.frame_rate}

    # What a family supplies or refines.

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """[tokens, width]. `pictures` are those of the row, resized, if the prompt sees them.

        A result that is shorter than `prompt.length` is padded with zeros.
        """
        raise NotImplementedError(f"{type(self).__name__} has no text encoder")

    def encode_pooled(self, prompt: Prompt) -> Tensor:
        """A branch's `pooled` prompt as [width]."""
        raise NotImplementedError(f"{type(self).__name__} has no pooled text")

    def encode_picture(self, state: DiffusionRequestState, picture: Picture, pictures: InputPictures) -> Tensor:
        """[tokens, width]."""
        return self.autoencoder.encode(pictures.pixels(picture), self.tiles_encoding(state))[0].to(self.dtype)

    def tiles_encoding(self, state: DiffusionRequestState) -> bool:
        return self.tiles_pictures and bool(state.sampling.vae_tiling)

    def noise_dtype(self, state: DiffusionRequestState) -> torch.dtype:
        """The same seed gives other noise in another dtype."""
        return self.latent_dtype or self.dtype

    def times(self, state: DiffusionRequestState, segment: SegmentSpec) -> tuple[float, ...]:
        """The numbers that condition a segment's modulation, as `Transformer.condition` reads them."""
        return (0.0,) if segment.clean else (state.time,)

    def shift(self, state: DiffusionRequestState, solver: Any) -> float:
        """The `mu` of the flow schedule."""
        return shift_by_tokens(solver, state.first_branch.target.length)

    def features(self, state: DiffusionRequestState, segment: SegmentSpec, branch: int, output: int) -> Tensor | None:
        """A segment's input to the transformer, or None if it was not encoded because pages hold it."""
        if isinstance(segment, Picture):
            return state.encoded.get(segment.name)
        if isinstance(segment, Text):
            embeds = state.encoded.get(f"{argument_prefix(branch)}prompt_embeds")
            return None if embeds is None else embeds[segment.start : segment.start + segment.length]
        if isinstance(segment, Source):
            return state.encoded[SOURCE][output].to(self.dtype)
        assert state.latents is not None
        latents = state.latents[output].to(self.dtype)
        if "condition" in state.encoded:
            return torch.cat([latents, state.encoded["condition"][output]], dim=1)
        return latents

    def draw(
        self, state: DiffusionRequestState, inputs: Mapping[str, Any], pictures: InputPictures
    ) -> dict[str, Tensor]:
        """Whatever takes random numbers, in the order in which diffusers draws them. It runs once per request.

        A family may add "condition", [outputs, tokens, width], whose features join the target's at every step.
        """
        drawn = {}
        repaint = state.first_branch.target.repaint
        if repaint is not None and repaint.reads_picture:
            drawn = encode_repaint(self, state, repaint, pictures)
            if repaint.pastes:
                state.overlay = pictures.overlay(repaint.picture)
        drawn["latents"] = self.initial_latents(state, inputs)
        return drawn

    def lora_components(self) -> dict[str, nn.Module]:
        """With the encoders that are kept under their names in the checkpoint."""
        encoders = {name: model for name, model in self.named_children() if name.startswith("text_encoder")}
        return super().lora_components() | encoders

    # Encoding.

    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        repaint = state.first_branch.target.repaint
        pictures = InputPictures(inputs, self.autoencoder, repaint)
        encoded: dict[str, Tensor] = {}
        returns_embeddings = state.plan.returns_trajectory and state.latents is None
        for number, branch in enumerate(state.plan.branches):
            missing = list(_not_in_pages(state, number))
            prefix = argument_prefix(number)
            needs_text = returns_embeddings or any(isinstance(segment, Text) for segment in missing)
            if branch.prompt is not None and needs_text:
                encoded |= self._embed(f"{prefix}prompt_embeds", branch.prompt, branch.seen_pictures, inputs, pictures)
            if branch.pooled is not None:
                name = f"{prefix}pooled_prompt_embeds"
                encoded[name] = self._embed_pooled(branch.pooled, inputs.get(name))
            for segment in missing:
                if isinstance(segment, Picture) and segment.name not in encoded:
                    encode = functools.partial(self.encode_picture, state, segment, pictures)
                    encoded[segment.name] = self.cached_picture(state, segment, segment.label, encode)
        if returns_embeddings:
            state.embeddings = {name: encoded[name][None] for name in _RETURNED_EMBEDDINGS if name in encoded}
        if self.first_expert.refined_streams:
            encoded |= refine_streams(self, state, encoded)
        if state.latents is None:
            if self.first_expert.scheduled_width:
                encoded[SCHEDULE] = modulate_schedule(self, state, self._schedules)
            encoded |= self.draw(state, inputs, pictures)
        return encoded

    @property
    def first_expert(self) -> Transformer:
        return self[next(iter(self.transformers))]

    def clear_caches(self) -> None:
        super().clear_caches()
        self._schedules.clear()

    def encode_ahead(self, state: DiffusionRequestState, upcoming: Sequence[Prompt]) -> None:
        """If the request has to bring the encoder to the GPU, other prompts share the visit."""
        needed = []
        for number, branch in enumerate(state.plan.branches):
            if branch.plain_prompt and any(isinstance(segment, Text) for segment in _not_in_pages(state, number)):
                needed.append(branch.plain_prompt)
        prompts = [prompt for prompt in dict.fromkeys([*needed, *upcoming]) if self.is_worth_encoding_ahead((prompt,))]
        if len(prompts) > 1 and prompts[0] in needed:
            run_in_convoy(functools.partial(self._embed_plain, prompt) for prompt in prompts[:_MOST_IN_ONE_VISIT])

    def _embed_plain(self, prompt: Prompt) -> None:
        self.cached((prompt,), lambda: self.encode_text(prompt, []))

    def cached_picture(
        self, state: DiffusionRequestState, picture: Picture, kind: Hashable, encode: Callable[[], Tensor]
    ) -> Tensor:
        """As `cached`, for an encoding of this `kind` of a picture, which may have no key."""
        if not picture.key:
            return encode()
        pixels = (picture.key, picture.mode, picture.size, picture.fit, picture.shape)
        return self.cached((kind, pixels, self.tiles_encoding(state)), encode)

    def _embed(
        self, name: str, prompt: Prompt, seen: list[Picture], inputs: Mapping[str, Any], pictures: InputPictures
    ) -> dict[str, Tensor]:
        if prompt.given:
            embeds = self._take(inputs[name])
            if f"{name}_mask" not in inputs:
                return {name: embeds}
            mask = self._take(inputs[f"{name}_mask"]) != 0
            return {name: embeds[mask], f"{name}_mask": mask}

        def encode() -> Tensor:
            return self.encode_text(prompt, [pictures.resized(picture) for picture in seen])

        embeds = self.cached((prompt, *seen), encode) if all(picture.key for picture in seen) else encode()
        if len(embeds) < prompt.length:
            embeds = torch.nn.functional.pad(embeds, (0, 0, 0, prompt.length - len(embeds)))
        return {name: embeds}

    def _embed_pooled(self, prompt: Prompt, given: Any) -> Tensor:
        if prompt.given:
            return self._take(given)
        return self.cached(("pooled", prompt), lambda: self.encode_pooled(prompt))

    def _take(self, given: Any) -> Tensor:
        """A caller's tensor or array, without its batch axis, or the only one of a list."""
        return to_device(torch.as_tensor(given[0]), self.device, self.dtype)

    def private_vae(self, *, tiling: bool = False) -> Any:
        return private_copy(self.autoencoder.vae, tiling)

    # The steps.

    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        sides = [tokens * size for tokens, size in zip(state.first_branch.target.shape, self.patch, strict=True)]
        noise = torch.randn(1, self.channels, *sides, generator=generator, dtype=self.noise_dtype(state))
        return self.pack_latents(state, noise)[0]

    def pack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        if latents.ndim > 3:
            latents = patchify(latents, self.patch)
        return latents.to(self.latent_dtype or self.dtype).contiguous()

    def prepare_encode(self, state: DiffusionRequestState, encoded: Mapping[str, Tensor]) -> None:
        super().prepare_encode(state, encoded)
        grids: list[Grid] = [*state.first_branch.pictures, state.first_branch.target]
        state.img_shapes = [grid.shape for grid in grids]

    def solver_for(self, state: DiffusionRequestState) -> Any:
        asked = state.sampling.extra_args
        solver = requested_solver(self.solver, asked.get("scheduler"), asked.get("flow_shift"), state.warn)
        if solver.order > self.solver.order:
            raise InvalidRequestError(f"{asked['scheduler']} takes two forwards a step, so it needs family='diffusers'")
        return solver

    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        set_flow_timesteps(solver, state.sampling, self.shift(state, solver), self.solvers_space_flow_sigmas)

    def begin_chunk(self, state: DiffusionRequestState) -> None:
        super().begin_chunk(state)
        if SCHEDULE in state.encoded:
            times = schedule_times(state, state.scheduler.timesteps)
            state.vectors_by_time = dict(zip(times, state.encoded[SCHEDULE].unbind(), strict=True))
        repaint = state.first_branch.target.repaint
        if repaint is not None and not repaint.has_latents:
            state.latents = noised_source(state)

    def prefix_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        return [self._fill(state, segment, branch, output) for segment in state.segments(branch) if segment.stored]

    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        return [self._fill(state, segment, branch, output) for segment in state.segments(branch) if not segment.stored]

    def _fill(self, state: DiffusionRequestState, segment: SegmentSpec, branch: int, output: int) -> Segment:
        times = self.times(state, segment)
        vector = state.encoded.get(f"{argument_prefix(branch)}pooled_prompt_embeds")
        if state.vectors_by_time:
            vector = state.vectors_by_time[times[0]]
        return Segment(
            segment.stream,
            self.features(state, segment, branch, output),
            positions_of(segment),
            times,
            segment.span,
            target=isinstance(segment, Target),
            vector=vector,
        )

    def context_features(self, state: DiffusionRequestState, context_id: str) -> tuple[str, Tensor]:
        role, _, number = context_id.rpartition("/")
        (context,) = (context for context in state.plan.branches[int(number)].contexts if context.role == role)
        features = self.features(state, context.segment, int(number), 0)
        assert features is not None
        for expert in self.transformers:
            if any(layer.cache_role == role for layer in self[expert].attention_layers.values()):
                return expert, features
        raise ValueError(f"no attention layer has the cache role {role!r}")

    def guidance_scale(self, state: DiffusionRequestState) -> float:
        return state.sampling.true_cfg_scale or state.sampling.guidance_scale or 1.0

    def step_scheduler(self, state: DiffusionRequestState, prediction: Tensor) -> None:
        super().step_scheduler(state, prediction)
        repaint = state.first_branch.target.repaint
        if repaint is not None and repaint.keeps_unmasked:
            state.latents = keep_unmasked(state)

    # Decoding.

    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        target = state.first_branch.target
        pixels = self.autoencoder.decode(latents, target.shape, bool(state.sampling.vae_tiling))
        if target.crop is not None:
            left, top, right, bottom = target.crop
            pixels = pixels[..., top:bottom, left:right]
        return pixels.squeeze(2) if self.output_kind == "images" else pixels

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """Video VAEs are causal, so the first frame needs no other."""
        frame = math.prod(state.first_branch.target.shape[-2:])
        return super().preview(state, latents[:, :frame], prediction[:, :frame])

    def post_decode(self, state: DiffusionRequestState) -> Decoded:
        decoded = super().post_decode(state)
        if state.overlay is None:
            return decoded
        return Decoded(decoded.kind, paste_back(decoded.data, state.overlay))


def _not_in_pages(state: DiffusionRequestState, branch: int) -> Iterator[SegmentSpec]:
    """The segments of a branch that a forward will have to compute."""
    end = 0
    for segment in state.plan.branches[branch].segments:
        end += segment.length
        if not segment.stored or state.stored[branch] < end:
            yield segment
    for context in state.plan.branches[branch].contexts:
        if state.stored[context.id(branch)] < context.segment.length:
            yield context.segment
