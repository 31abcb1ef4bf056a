"""What a model will need of a GPU, learnt by building it without weights from its configs and headers."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from calotype.config import DiffusionConfig, is_encoder
from calotype.errors import InvalidRequestError
from calotype.inputs.own_requests import USUAL_SIDE, own_request, pages_needed, useful_pages
from calotype.inputs.planner import Planner
from calotype.ipc import export, tensors
from calotype.layers.linear import Linear
from calotype.loader.blank import BlankLoader
from calotype.loader.components import Loader
from calotype.memory.movable import Movable
from calotype.memory.offload import resting_indices
from calotype.memory.plan import GIB, Footprint, MemoryPlan, Placement, plan_memory
from calotype.memory.work import Workload, WorkModel, peak_bytes_of, token_bytes, widening_bytes
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.family import Family, NativeFamily
from calotype.plugins import import_class
from calotype.request import DiffusionRequest

_META = torch.device("meta")
_ONE_PICTURE = Workload(tokens=4608, pages=1, area=USUAL_SIDE**2, frames=1)
_PIXEL_VALUES = 768  # what the decoder of Stable Diffusion and FLUX holds for each pixel
_TRACED_SIDE = 8
_TRACED_FRAMES = 3  # from the third on, a video decoder's caches are full
# A stock pipeline's work is not known beforehand, so it gets an allowance.
_PICTURE_ALLOWANCE = 3 * GIB
_VIDEO_ALLOWANCE = 8 * GIB
_MOST_ALLOWED_SHARE = 0.4


@dataclass(frozen=True)
class NativeForecast:
    """`usual` is the heaviest usual request, and `useful_pages` the most that the pool has use for."""

    footprint: Footprint
    work: WorkModel
    usual: Workload
    page_bytes: int
    useful_pages: int
    _movable: Movable
    _origins: dict[nn.Module, tuple[str, str]]
    _kept: Collection[nn.Module]

    def first_plan(self, config: DiffusionConfig, budget: int) -> tuple[MemoryPlan, Workload]:
        """For the usual request or, if nothing makes that fit, for the same with tiling. The pool gets what is left."""
        pages = config.kv_cache_pages or self.usual.pages
        for workload in (self.usual, self.usual._replace(tiled=True)):
            work = self.work.bytes_for([workload])
            plan = plan_memory(self.footprint, config.offload, budget, pages * self.page_bytes, work)
            if plan.fits:
                if not config.kv_cache_pages:
                    pages = min(self.useful_pages, pages + self.pages_in(budget - plan.peak))
                return dataclasses.replace(plan, pool=pages * self.page_bytes), workload
        work = self.work.bytes_for([self.usual])
        return plan_memory(self.footprint, config.offload, budget, pages * self.page_bytes, work), self.usual

    def pages_in(self, size: int) -> int:
        return max(0, size // self.page_bytes)

    def placing(self, loader: Loader, placement: Placement) -> Loader:
        """A loader that puts on the host what the placement has there, and skips what the family is going to drop."""
        loader = dataclasses.replace(loader, dropped=self._by_component(self._dropped_layers()))
        if placement.offload == "none":
            return loader
        matrices = list(self._movable.tables)
        for stacks, is_expert in ((self._movable.encoders, False), (self._movable.experts, True)):
            for stack in stacks:
                indices = resting_indices(placement, len(stack), is_expert=is_expert)
                matrices += [matrix for index in indices for matrix in stack[index].matrices]
        offloaded = self._by_component(module for matrix in matrices for module in matrix.modules)
        return dataclasses.replace(loader, offloaded=offloaded)

    def _dropped_layers(self) -> Iterator[nn.Module]:
        """Of the encoders of which the family keeps a part."""
        encoders = set(filter(is_encoder, self._by_component(self._kept)))
        for module, (component, _) in self._origins.items():
            if component in encoders and module not in self._kept and isinstance(module, nn.Linear | Linear):
                yield module

    def _by_component(self, modules: Iterable[nn.Module]) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for component, name in filter(None, map(self._origins.get, modules)):
            names.setdefault(component, set()).add(name)
        return names


@dataclass(frozen=True)
class PipelineForecast:
    footprint: Footprint
    allowance: int
    _parts: dict[str, nn.Module]

    def first_plan(self, config: DiffusionConfig, budget: int) -> tuple[MemoryPlan, None]:
        work = min(self.allowance, max(0, int(_MOST_ALLOWED_SHARE * budget)))
        return plan_memory(self.footprint, config.offload, budget, 0, work), None

    def placing(self, loader: Loader, placement: Placement) -> Loader:
        from calotype.models.adapter.offload import components_on_host

        return dataclasses.replace(loader, components_on_host=components_on_host(self._parts, placement))


Forecast = NativeForecast | PipelineForecast


def make_forecast(blank: BlankLoader, planner_class: type[Planner]) -> Forecast:
    """For the rank, dtype and quantisation of `blank`."""
    family_class = import_class(planner_class.family, Family)
    if issubclass(family_class, NativeFamily):
        return _of_native(family_class(blank), blank, planner_class)
    return _of_pipeline(family_class, blank)


def usual_request(planner: Planner, **arguments: int) -> DiffusionRequest:
    """The heaviest usual request, planned. `arguments` may give it another size."""
    request = own_request(planner, "usual", planner.heavy_arguments() | arguments, USUAL_SIDE, export)
    return planner.without_limits().plan(request, tensors.read_array)


def workload_of(request: DiffusionRequest, config: DiffusionConfig) -> Workload:
    """This rank's share of a planned request."""
    sampling = request.sampling_params
    tokens = request.plan.step_tokens + sum(sequence.prefix_len for sequence in request.diffusion_kv_requests)
    ranks = config.sequence_parallel_size * min(config.cfg_parallel_size, request.plan.num_branches)
    frames = 0 if sampling.output_type == "latent" else (sampling.num_frames or 1) * len(sampling.seeds)
    area = (sampling.height or USUAL_SIDE) * (sampling.width or USUAL_SIDE)
    pages = pages_needed(request, config.page_size)
    tiled = bool(sampling.vae_tiling)
    trajectory_bytes = request.plan.trajectory_bytes
    return Workload(math.ceil(tokens / ranks), pages, area, frames, tiled, sampling.num_steps, trajectory_bytes)


def movable_in(family: NativeFamily) -> Movable:
    encoders = [model for name, model in family.named_children() if "_encoder" in name]
    encoders += [family[expert].precomputing for expert in family.transformers]
    return Movable.of(encoders, [family[expert].blocks for expert in family.transformers])


def _of_native(family: NativeFamily, blank: BlankLoader, planner_class: type[Planner]) -> NativeForecast:
    config = blank.config
    movable = movable_in(family)
    blocks = [block.module for stack in movable.experts for block in stack]
    layers = family.attention_layers().values()
    width = max(layer.width for layer in layers)
    schedule_bytes = sum(family[expert].scheduled_width for expert in family.transformers) * family.dtype.itemsize
    work = WorkModel(token_bytes(blocks, width, family.dtype), widening_bytes(blocks), 0, None, schedule_bytes)
    if blank.is_leader:
        work = _with_decoder(work, family)
    depth = max(Counter(layer.cache_role for layer in layers).values())
    most_heads = [layer.share(0, config.tensor_parallel_size * config.sequence_parallel_size) for layer in layers]
    page_values = depth * config.page_size * 2 * max(layer.num_kv_heads * layer.head_size for layer in most_heads)
    usual = _usual_workload(planner_class, blank)
    useful = useful_pages(usual.pages, config) if planner_class.stores_kv else 1
    page_bytes = page_values * family.dtype.itemsize
    footprint = movable.footprint(family)
    return NativeForecast(footprint, work, usual, page_bytes, useful, movable, blank.origins(), set(family.modules()))


def _with_decoder(work: WorkModel, family: NativeFamily) -> WorkModel:
    """A decoder's memory grows with the area, so a small decode on the meta device tells it for all sizes."""
    autoencoder = next((module for module in family.children() if isinstance(module, Autoencoder)), None)
    if autoencoder is None:
        return dataclasses.replace(work, pixel_bytes=_PIXEL_VALUES * family.dtype.itemsize)
    frames = _TRACED_FRAMES if family.output_kind == "frames" else 1
    shape = (frames, _TRACED_SIDE, _TRACED_SIDE)[-len(autoencoder.patch) :]
    tokens = torch.empty(1, math.prod(shape), autoencoder.channels * math.prod(autoencoder.patch), device=_META)
    peak = peak_bytes_of(lambda: autoencoder.decode(tokens, shape, tiling=False))
    pixel_bytes = peak / (_TRACED_SIDE * autoencoder.stride) ** 2
    return dataclasses.replace(work, pixel_bytes=pixel_bytes, tile_area=_tile_area(autoencoder.vae))


def _tile_area(vae: Any) -> int | None:
    side = getattr(vae, "tile_sample_min_size", None) or getattr(vae, "tile_sample_min_height", None)
    return side and side**2


def _usual_workload(planner_class: type[Planner], loader: Loader) -> Workload:
    planner = planner_class(loader.checkpoint, loader.config)
    try:
        return workload_of(usual_request(planner), loader.config)
    except InvalidRequestError:  # the family needs more than a prompt and a picture
        return _ONE_PICTURE


def _of_pipeline(family_class: type[Family], blank: BlankLoader) -> PipelineForecast:
    from calotype.models.adapter.family import DiffusersAdapter
    from calotype.models.adapter.offload import footprint_of
    from calotype.models.adapter.opening import load_models, makes_video

    if not issubclass(family_class, DiffusersAdapter):
        raise InvalidRequestError(f"{family_class.__name__} is neither a native family nor the adapter")
    parts = {name: part for name, part in load_models(blank).items() if part is not None}
    allowance = _VIDEO_ALLOWANCE if makes_video(blank.checkpoint) else _PICTURE_ALLOWANCE
    return PipelineForecast(footprint_of(parts), allowance, parts)
