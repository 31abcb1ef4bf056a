"""Filling an empty stock model layer by layer, so that each can be quantised or offloaded before the next is read."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from calotype.config import is_encoder
from calotype.layers.linear import LinearPart, frozen
from calotype.layers.quant import PackedLinear
from calotype.loader.quantiser import Role
from calotype.loader.weights import Weights
from calotype.memory.host import pinned_copy, pinned_empty

_MODULATION = re.compile(r"(^|[._])(norm\w*|mod|modulation|time_emb_proj)(\.|$)")


def role_of(component: str) -> Role:
    """That of the linear layers in a component's blocks."""
    if is_encoder(component):
        return Role.ENCODER
    return Role.PRODUCT if component.startswith(("transformer", "unet")) else Role.SENSITIVE


class Assembly:
    """`model` is on the meta device but for its buffers. `names` maps the names of its tensors to those in `weights`.

    The weights of the modules at the paths `offloaded` go to the host.
    """

    def __init__(
        self, model: Any, weights: Weights, names: Mapping[str, str], role: Role, offloaded: Collection[str]
    ) -> None:
        self._model = model
        self._weights = weights
        self._names = names
        self._role = role
        self._offloaded = offloaded

    def fill(self) -> list[str]:
        """Returns the names of the tensors that `weights` lacks, which are left as None."""
        packed = self._pack_layers()
        tied: dict[int, list[str]] = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if name.rpartition(".")[0] not in packed:
                tied.setdefault(id(tensor), []).append(name)
        missing = [name for names in tied.values() for name in self._load_tied(names)]
        for module in self._model.modules():
            if not isinstance(module, PackedLinear):
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self._weights.device))
        return missing

    def _pack_layers(self) -> set[str]:
        """Put quantised layers in the place of the blocks' own, where that is called for. Returns their paths."""
        packed = set()
        for path, stock in _layers_in_blocks(self._model).items():
            name = self._names.get(f"{path}.weight", "").removesuffix(".weight")
            has_bias = stock.bias is not None
            if not name or (has_bias and f"{path}.bias" not in self._names) or self._stays_wide(path):
                continue
            role = Role.MODULATION if self._role is Role.PRODUCT and _MODULATION.search(path) else self._role
            part = LinearPart.whole(name, tuple(stock.weight.shape))
            if layer := self._weights.load_packed([part], has_bias, role):
                layer.hides_weight = path.endswith(".wo")  # T5 reads it thrice a call for its dtype, unless it is None
                if path in self._offloaded:
                    layer.codes = pinned_copy(layer.codes)
                self._model.set_submodule(path, layer)
                packed.add(path)
        return packed

    def _load_tied(self, names: list[str]) -> list[str]:
        """These are one tensor, unless the file has different values for them. Returns them if it has none."""
        loaded = {name: self._load(name) for name in names if name in self._names}
        first = next(iter(loaded.values()), None)
        for name in names:
            own = loaded.get(name, first)
            is_same = own is first or own is None or first is None or _have_equal_values(own, first)
            path, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(path), attribute, first if is_same else own)
        return [] if loaded else names

    def _load(self, name: str) -> Tensor:
        """Always a copy, or each weight would keep a mapping of the whole file."""
        path, _, attribute = name.rpartition(".")
        empty = getattr(self._model.get_submodule(path), attribute)
        dtype = empty.dtype
        if empty.is_floating_point():
            dtype = torch.float32 if self._stays_wide(name) else self._weights.dtype
        if path in self._offloaded and attribute == "weight":
            tensor = pinned_empty(empty.shape, dtype)
        else:
            tensor = torch.empty(empty.shape, dtype=dtype, device=self._weights.device)
        self._weights.read_into(tensor, self._names[name])
        return frozen(tensor) if isinstance(empty, nn.Parameter) else tensor

    def _stays_wide(self, name: str) -> bool:
        if is_of_transformers(type(self._model)) and self._weights.dtype != torch.float16:
            return False
        return not set(self._model._keep_in_fp32_modules or ()).isdisjoint(name.split("."))


def _have_equal_values(tensor: Tensor, other: Tensor) -> bool:
    return tensor.is_meta or torch.equal(tensor.to(other.device), other)


def is_of_transformers(stock: type) -> bool:
    return not hasattr(stock, "load_config")


def _layers_in_blocks(model: nn.Module) -> dict[str, nn.Linear]:
    layers: dict[str, nn.Linear] = {}
    for path, blocks in model.named_modules():
        if isinstance(blocks, nn.ModuleList):
            layers |= {name: layer for name, layer in blocks.named_modules(prefix=path) if type(layer) is nn.Linear}
    return layers
