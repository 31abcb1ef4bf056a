"""Offload for a stock pipeline, through diffusers' group offloading. A component rests on the host whole."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from calotype.layers.linear import frozen
from calotype.layers.quant import PackedLinear
from calotype.loader.assembly import role_of
from calotype.loader.quantiser import Role
from calotype.memory.host import pinned_copy
from calotype.memory.movable import bytes_of
from calotype.memory.plan import Footprint, Placement


def footprint_of(parts: Mapping[str, nn.Module]) -> Footprint:
    """An encoder moves layer by layer, and a denoiser block by block."""
    encoders = []
    experts = []
    for name, part in _offloadable(parts).items():
        if role_of(name) is Role.ENCODER:
            encoders.append([_own_bytes(module) for module in part.modules()])
        else:
            lists = [child for child in part.children() if isinstance(child, nn.ModuleList)]
            experts.append([bytes_of(block) for blocks in lists for block in blocks])
    fixed = sum(map(bytes_of, parts.values())) - sum(map(sum, encoders + experts))
    return Footprint(max(0, fixed), 0, encoders, experts, is_divisible=False)


def components_on_host(parts: Mapping[str, nn.Module], placement: Placement) -> list[str]:
    roles = {"none": (), "encoders": (Role.ENCODER,), "blocks": (Role.ENCODER, Role.PRODUCT)}[placement.offload]
    return [name for name in _offloadable(parts) if role_of(name) in roles]


def _offloadable(parts: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Not a VAE, and nothing that a library has quantised."""
    return {
        name: part
        for name, part in parts.items()
        if role_of(name) is not Role.SENSITIVE and not getattr(part.config, "quantization_config", None)
    }


def _own_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))


def _pin(denoiser: nn.Module) -> None:
    """diffusers would round each size up to a power of two, and leave a block's buffers on the GPU."""
    for layer in denoiser.modules():
        if isinstance(layer, PackedLinear):
            for name, buffer in list(layer.named_buffers()):
                setattr(layer, name, frozen(buffer))
    for parameter in denoiser.parameters():
        if parameter.numel():
            parameter.data = pinned_copy(parameter)


class GroupOffloader:
    """The components `names` of `parts` are on the host already."""

    def __init__(self, parts: nn.ModuleDict, names: Collection[str], device: torch.device) -> None:
        from diffusers.hooks import apply_group_offloading

        self._parts = parts
        self._names = names
        for name in names:
            grouping: dict[str, Any] = {"offload_type": "leaf_level"}
            if role_of(name) is not Role.ENCODER:  # which runs once a request, and is not worth keeping pinned
                grouping = {"offload_type": "block_level", "num_blocks_per_group": 1}
                _pin(parts[name])
            apply_group_offloading(parts[name], device, use_stream=True, low_cpu_mem_usage=True, **grouping)

    def drop_all(self) -> None:
        """A group that was fetched ahead, or whose call was aborted, goes back to its copy on the host."""
        from diffusers.hooks.group_offloading import GroupOffloadingHook

        for name in self._names:
            for module in self._parts[name].modules():
                registry = getattr(module, "_diffusers_hook", None)
                for hook in registry.hooks.values() if registry else ():
                    if isinstance(hook, GroupOffloadingHook):
                        hook.group.offload_()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For moving the family: these components are hidden meanwhile."""
        hidden = {name: self._parts.pop(name).to("cpu") for name in self._names}
        try:
            yield
        finally:
            self._parts.update(hidden)
