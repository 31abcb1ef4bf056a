"""The half of a family that runs on the workers."""

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor, nn

from calotype.errors import GenerationError, InvalidRequestError
from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch, Segment
from calotype.layers.transformer import Transformer
from calotype.loader.components import Loader
from calotype.loader.lora.cache import LoRACache
from calotype.loader.lora.converter import Converter
from calotype.loader.solvers import begin_at, follows_flow, take_step
from calotype.memory.graphs import GraphCache
from calotype.models.base.autoencoder import private_copy
from calotype.models.base.noisy_euler import NoisyEuler, step_generator
from calotype.models.base.state import DiffusionRequestState
from calotype.models.base.uploads import to_device
from calotype.outputs import MediaKind
from calotype.request import LoRAFile, Rollout
from calotype.segments import Prompt


@dataclass(frozen=True)
class Decoded:
    """A request's outputs, stacked as diffusers stacks them, except that "pil" is a uint8 array shaped like "np".

    A video may have `sound`. `extras` is whatever else a pipeline gives, with an entry for each output.
    """

    kind: MediaKind
    data: np.ndarray | Tensor
    rate: float | None = None
    sound: np.ndarray | Tensor | None = None
    sound_rate: float | None = None
    extras: Mapping[str, np.ndarray | Tensor | list[str]] = field(default_factory=dict)


class Family(nn.Module):
    """A loaded model. Its modules are its attributes, so that sleep can move them."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.device = loader.device
        self.dtype = loader.dtype
        self.stage_durations: dict[str, float] = {}
        self.graphs = GraphCache(loader.device)
        self.lora_cache = LoRACache(loader, self.lora_components, self.lora_converter)

    def attention_layers(self) -> dict[str, AttentionLayer]:
        return {}

    def report(self) -> dict[str, Any]:
        """Plain values that the planner can only learn from the loaded model."""
        return {}

    def clear_caches(self) -> None:
        """Forget whatever earlier requests left."""

    def release_derived(self) -> None:
        """Before the weights move or change: let go of all that was made of them, or points to them."""
        self.clear_caches()
        self.use_loras(())
        self.lora_cache.clear()
        self.graphs.clear()

    def lora_components(self) -> dict[str, nn.Module]:
        """The models that LoRAs may adapt and updates may change, by their names in the checkpoint."""
        return {}

    def lora_converter(self) -> Converter | None:
        """What knows the names that trainers give to their layers, if no table here does."""
        return None

    def use_loras(self, files: tuple[LoRAFile, ...]) -> list[str]:
        """Compute with exactly these from now on. Returns the warnings about them."""
        return self.lora_cache.activate(files)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """A state's latents as diffusers returns them for `output_type="latent"`."""
        return latents


class WholeFamily(Family, ABC):
    """A model that keeps its own loop, and so runs in request mode only."""

    @abstractmethod
    def generate(
        self,
        states: Sequence[DiffusionRequestState],
        inputs: Sequence[Mapping[str, Any]],
        on_step: Callable[[int, int], None],
    ) -> list[Decoded]:
        """Run a batch of requests. Call `on_step(done, total)` at safe points, and let what it raises through."""

    def may_pause(self) -> bool:
        """Asked within `on_step`, for a request whose plan has `pauses`: whether others may run before it returns."""
        return False

    def preview(self, state: DiffusionRequestState) -> Tensor | None:
        """Asked within `on_step`: how the request will look, as [channels, height, width] in [-1, 1]."""
        return None


class NativeFamily(Family, ABC):
    """The mathematics of one family. The runner owns the loop, guidance, packing and parallelism.

    These are all the methods that the runner calls. `SegmentFamily` derives most of them from the planner's segments.
    A subclass fills `transformers` and `solver`, and on the leader `vae` and its encoders.
    `encode`, `noise` and `decode` run on the leader alone; everything else runs on every rank.
    """

    lora_loader: ClassVar[str | None] = None
    """The name of a diffusers mixin that knows the trainers' names for this family's layers."""

    output_kind: ClassVar[MediaKind] = "images"
    frame_rate: float | None = None
    solver: Any
    vae: Any

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.transformers = nn.ModuleDict()
        capacity = loader.config.encoder_cache_mb * 2**20
        self._encodings: LRUCache[Hashable, Tensor] = LRUCache(capacity, lambda tensor: tensor.nbytes)

    # What a family supplies.

    @abstractmethod
    def encode(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Run the encoders for whatever `state.stored` does not cover. `inputs` holds PIL pictures and tensors.

        "prompt_embeds", "prompt_embeds_mask" and their "negative_" twins go to the state's fields of those names.
        """

    @abstractmethod
    def noise(self, state: DiffusionRequestState, generator: torch.Generator) -> Tensor:
        """One output's starting latents, drawn as diffusers draws them, and packed as [tokens, width]."""

    @abstractmethod
    def set_timesteps(self, state: DiffusionRequestState, solver: Any) -> None:
        """Give a fresh solver the request's schedule. It stays on the CPU, so the runner reads it for free."""

    @abstractmethod
    def step_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        """The tokens that a row computes at this step. Those of the target are marked so."""

    @abstractmethod
    def decode(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """Packed latents as pixels in [-1, 1]: [n, channels, height, width], with frames before height for video.

        It may run on a second thread, beside `encode` or another `decode`: use `private_vae`.
        """

    @abstractmethod
    def guidance_scale(self, state: DiffusionRequestState) -> float:
        """The weight of the prompt against the negative prompt at this step."""

    # What it may refine.

    def active_branches(self, state: DiffusionRequestState) -> int:
        """How many of the request's branches run at this step. Guidance that stops midway returns 1 from then on."""
        return state.plan.num_branches

    def guide(self, state: DiffusionRequestState, predictions: Sequence[Tensor]) -> Tensor:
        """One prediction from those of several active branches. This is classifier-free guidance."""
        positive, negative = predictions
        return negative + self.guidance_scale(state) * (positive - negative)

    def encode_ahead(self, state: DiffusionRequestState, upcoming: Sequence[Prompt]) -> None:
        """Precedes `encode` while the encoders are offloaded. It may put later prompts' encodings in the cache."""

    def lora_components(self) -> dict[str, nn.Module]:
        return dict(self.transformers.items())

    def lora_converter(self) -> Converter | None:
        if self.lora_loader is None:
            return None
        return getattr(importlib.import_module("diffusers.loaders"), self.lora_loader).lora_state_dict

    def solver_for(self, state: DiffusionRequestState) -> Any:
        """A fresh solver."""
        return copy.deepcopy(self.solver)

    def prefix_segments(self, state: DiffusionRequestState, branch: int, output: int) -> list[Segment]:
        """The tokens that a sequence stores in pages. Asked for only when some must be written."""
        return []

    def context_features(self, state: DiffusionRequestState, context_id: str) -> tuple[str, Tensor]:
        """The transformer that a context belongs to, and its input for `write_contexts`."""
        raise NotImplementedError(f"{type(self).__name__} has no contexts")

    def context_id(self, state: DiffusionRequestState, branch: int) -> str | None:
        """The one context that a branch reads at this step. With None, each cache role reads its own."""
        return None

    def expert(self, state: DiffusionRequestState) -> str:
        """The key in `transformers` of the one that runs this step."""
        return "transformer"

    def zero_keys(self, query_len: int) -> int:
        """How many all-zero keys join the softmax of a denoising row."""
        return 0

    def pack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """The caller's `latents` as [outputs, tokens, width]."""
        return latents.to(self.dtype)

    def latents_between_steps(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        """Packed latents as the stock pipeline holds them from step to step, which is how a trajectory has them."""
        return latents

    def preview(self, state: DiffusionRequestState, latents: Tensor, prediction: Tensor) -> Tensor:
        """The first output as the flow's straight line would end it, as [channels, height, width]."""
        sigma = float(state.scheduler.sigmas[state.step_index])  # `latents` have already taken the step
        pixels = self.decode(state, latents[:1] - sigma * prediction[:1])[0]
        return pixels if pixels.ndim == 3 else pixels[:, 0]

    def begin_chunk(self, state: DiffusionRequestState) -> None:
        """Set the latents and a fresh schedule. A chunked family picks the chunk's own latents after this."""
        state.latents = state.encoded["latents"]
        state.scheduler = self.solver_for(state)
        self.set_timesteps(state, state.scheduler)
        if state.plan.rollout is not None:
            state.scheduler = _rollout_solver(state, state.plan.rollout)
        state.timesteps = list(state.scheduler.timesteps)  # read several times a step, which a list makes cheap
        state.step_index = state.step_in_chunk = state.sampling.step_index
        begin_at(state.scheduler, state.step_index)

    # The stages, as the runner calls them.

    def initial_latents(self, state: DiffusionRequestState, inputs: Mapping[str, Any]) -> Tensor:
        if "latents" in inputs:
            return self.pack_latents(state, to_device(torch.as_tensor(inputs["latents"]), self.device))
        return to_device(torch.stack([self.noise(state, generator) for generator in state.generators]), self.device)

    def prepare_encode(self, state: DiffusionRequestState, encoded: Mapping[str, Tensor]) -> None:
        """Take in the leader's encodings. A request that resumes after losing its pages keeps its progress."""
        state.encoded |= encoded
        state.prompt_embeds = state.encoded.get("prompt_embeds")
        state.prompt_embeds_mask = state.encoded.get("prompt_embeds_mask")
        state.negative_prompt_embeds = state.encoded.get("negative_prompt_embeds")
        state.negative_prompt_embeds_mask = state.encoded.get("negative_prompt_embeds_mask")
        if state.prompt_embeds is not None:
            state.txt_seq_lens = [len(state.prompt_embeds)]
        if state.negative_prompt_embeds is not None:
            state.negative_txt_seq_lens = [len(state.negative_prompt_embeds)]
        if state.latents is None:
            state.do_true_cfg = state.sampling.do_classifier_free_guidance
            state.img_shapes = state.plan.details.get("img_shapes")
            if state.plan.chunks:
                state.total_chunks = len(state.plan.chunks)
                state.chunk_num_steps = state.sampling.num_steps
            self.begin_chunk(state)

    def denoise_step(self, batch: ForwardBatch, expert: str) -> Tensor:
        return self.transformers[expert](batch)

    def step_scheduler(self, state: DiffusionRequestState, prediction: Tensor) -> None:
        state.latents = take_step(state.scheduler, prediction, state.current_timestep, state.latents, state.generators)
        state.step_index += 1
        state.step_in_chunk += 1

    def post_decode(self, state: DiffusionRequestState) -> Decoded:
        """The finished latents, or the finished chunk, in the form that the caller asked for."""
        assert state.latents is not None
        output_type = state.sampling.output_type
        if output_type == "latent":
            return Decoded(self.output_kind, self.unpack_latents(state, finite(state.latents)), self.frame_rate)
        pixels = self.decode(state, state.latents)
        extremes = _extremes(state.latents, pixels)
        presented = present(pixels, output_type)
        finite(extremes)  # only now, so that a GPU has the whole decode queued before the host waits for it
        return Decoded(self.output_kind, presented, self.frame_rate)

    def end_chunk(self, state: DiffusionRequestState) -> None:
        """Follows each chunk's decode. The next chunk rebuilds its history."""
        state.chunk_index += 1
        if not state.request_denoise_completed:
            state.stored |= {key: 0 for key in state.stored if isinstance(key, int)}
            self.begin_chunk(state)

    # Helpers.

    def attention_layers(self) -> dict[str, AttentionLayer]:
        return {name: layer for key in self.transformers for name, layer in self[key].attention_layers.items()}

    def __getitem__(self, expert: str) -> Transformer:
        transformer = self.transformers[expert]
        assert isinstance(transformer, Transformer)
        return transformer

    def cached(self, key: Hashable, encode: Callable[[], Tensor]) -> Tensor:
        """An encoding by its content's `key`. Nobody may modify the result."""
        return remembered(self._encodings, (key, self.lora_cache.of_encoders), encode)

    def is_worth_encoding_ahead(self, key: Hashable) -> bool:
        return self._encodings.maxsize > 0 and (key, self.lora_cache.of_encoders) not in self._encodings

    def clear_caches(self) -> None:
        self._encodings.clear()

    def private_vae(self, *, tiling: bool = False) -> Any:
        """The VAE's weights with settings and frame caches of their own, so that calls cannot disturb each other."""
        return private_copy(self.vae, tiling)


def _rollout_solver(state: DiffusionRequestState, rollout: Rollout) -> Any:
    """Without noise it is the request's own, so that the picture is the ordinary one."""
    if not follows_flow(state.scheduler):
        raise InvalidRequestError("noise_level and return_trajectory are for flow models, and this is none")
    if not rollout.noise_level:
        return state.scheduler
    start, stop = (state.sampling.step_index + step for step in rollout.noisy_steps)
    generators = [step_generator(seed, state.chunk_index) for seed in state.sampling.seeds]
    return NoisyEuler(state.scheduler, rollout.noise_level, range(start, stop), generators, state.warn)


def remembered(cache: LRUCache[Hashable, Tensor], key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
    tensor = cache.get(key)
    if tensor is None:
        tensor = compute()
        if 0 < tensor.nbytes <= cache.maxsize:
            if tensor.untyped_storage().nbytes() > tensor.nbytes:  # the cache would hold more than it counts
                tensor = tensor.clone()
            cache[key] = tensor
    return tensor


def finite(tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise GenerationError(
            "the model produced NaN or infinite values; check the inputs, the guidance and any LoRA's scale, "
            "or use dtype 'bfloat16' or 'float32'"
        )
    return tensor


def _extremes(*tensors: Tensor) -> Tensor:
    """They are finite only if all values are, and finding them writes nothing."""
    return torch.stack([extreme.float() for tensor in tensors for extreme in (tensor.amin(), tensor.amax())])


def present(pixels: Tensor, output_type: str | None) -> np.ndarray | Tensor:
    """Pixels in [-1, 1] with channels second, converted on the device so that "pil" moves a quarter of the bytes."""
    pixels = (pixels * 0.5).add_(0.5).clamp_(0, 1)
    if output_type == "pt":
        return pixels if pixels.ndim == 4 else pixels.transpose(1, 2)
    pixels = pixels.movedim(1, -1).float()
    if output_type != "np":
        pixels = pixels.mul_(255).round_().to(torch.uint8, memory_format=torch.contiguous_format)
    return pixels.contiguous().cpu().numpy()
