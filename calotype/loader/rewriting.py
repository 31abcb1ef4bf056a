"""Writing other weights over a loaded model's, in place. It may be one of ours or a stock one."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from calotype.config import is_encoder
from calotype.errors import InvalidRequestError
from calotype.layers.linear import LinearPart, WeightSlice, weight_slices
from calotype.layers.packing import FP8, INT8
from calotype.layers.quant import PackedLinear
from calotype.layers.transformer import Transformer
from calotype.loader.component_files import ComponentFiles
from calotype.loader.components import Loader
from calotype.loader.layouts import resemblance
from calotype.loader.names import OwnNames, list_names
from calotype.loader.weights import Weights


class _Band(NamedTuple):
    """These `rows` of a tensor, in a quantised layer."""

    layer: PackedLinear
    part: LinearPart
    rows: slice
    first_output: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    def part_named(self, tensor: str) -> LinearPart:
        return dataclasses.replace(self.part, name=tensor.removesuffix(".weight"))


_Target = WeightSlice | _Band


class Rewrite:
    """Made only if `files` suit the model. It holds views of the weights, which must not move before `write`.

    `names` maps the model's name of each tensor that this rank takes to its name in `files`. `device` is where
    weights are quantised.
    """

    def __init__(self, loader: Loader, model: nn.Module, files: ComponentFiles, device: torch.device) -> None:
        self._loader = loader
        self._files = files
        self._weights = Weights(
            loader.checkpoint, files.component, device, loader.dtype, loader.shard_group, loader.quantiser, files=files
        )
        self._targets: dict[str, list[_Target]] = {}
        targets = _own_targets(model) if isinstance(model, Transformer) else _stock_targets(model)
        for held_as, target in targets:
            self._targets.setdefault(held_as, []).append(target)

        own_names = OwnNames(self._targets)
        self.names: dict[str, str] = {}
        self._unused = []
        for given in files.shapes:
            if (name := _find(own_names, given)) is None:
                self._unused.append(given)
            elif self.names.setdefault(name, given) != given:
                raise InvalidRequestError(f"{files.where} has {name} twice, as {self.names[name]} and as {given}")
            else:
                self._check(given, self._targets[name])

    def check_unused(self) -> None:
        """For a rank that holds a part of every tensor. Only those that the model itself leaves out may be unused."""
        files = self._files
        left_out: Mapping[str, tuple[int, ...]] = {}
        if self._unused and is_encoder(files.component):  # families keep only the layers that they run
            left_out = self._loader.stock_loader(files.component).tensor_shapes()
        known = OwnNames(left_out)
        for given in self._unused:
            if name := _find(known, given):
                self._check_shape(given, left_out[name])
            elif not files.table.is_leftover(given):
                raise self._unknown(given)
        if not self.names:
            raise InvalidRequestError(f"{files.where} has none of the tensors that the {files.component} uses")
        files.warn_of_unused(self._loader.warn)
        if self._unused:
            self._loader.warn(f"the {files.component} has no use for {list_names(self._unused)} in {files.where}")

    def write(self) -> None:
        for name, given in self.names.items():
            for target in self._targets[name]:
                if isinstance(target, _Band):
                    self._weights.load_band(target.layer, target.part_named(given), target.rows, target.first_output)
                else:
                    self._weights.load_slice(target._replace(name=given))

    def _check(self, given: str, targets: list[_Target]) -> None:
        for target in targets:
            self._check_shape(given, target.shape)
            if isinstance(target, _Band):
                form = target.layer.format_at(target.first_output)
                if form not in (FP8, INT8) and not self._weights.has_packed(target.part_named(given), form):
                    raise InvalidRequestError(
                        f"{given} is held in its file's own quantised format, into which no values can be written; "
                        "start the engine from an unquantised, FP8 or plain int8 file"
                    )
            elif target.held.is_floating_point() and self._holds_integers(given):
                raise InvalidRequestError(f"{self._files.where} has integers for {given}, which takes floats")

    def _holds_integers(self, given: str) -> bool:
        header = self._files.stored.headers[self._files.stored_name(given)]
        return header.dtype.startswith(("I", "U", "BOOL")) and self._files.format_of(given) is None

    def _check_shape(self, given: str, shape: tuple[int, ...]) -> None:
        files = self._files
        if files.shapes[given] != shape:
            raise InvalidRequestError(
                f"{files.where} has {files.stored_name(given)} of shape {files.shapes[given]}, "
                f"where the {files.component} has {shape}"
            )

    def _unknown(self, given: str) -> Exception:
        files = self._files
        hint = resemblance(files.stored.headers)
        if any(".lora_" in name or ".base_layer." in name for name in files.shapes):
            hint = "; these are the names of a LoRA: pass it as a request's lora, or merge it and unload its layers"
        elif near := difflib.get_close_matches(given, self._targets, n=1):
            hint = f"; did you mean {near[0]!r}?"
        stored = files.stored_name(given)
        return InvalidRequestError(f"{files.where} has {stored!r}, which the {files.component} lacks{hint}")


def _find(names: OwnNames, given: str) -> str | None:
    """Only a layer's name may be spelt in another way, because its weight is looked up by the suffix."""
    name = names.find(given)
    return name if name and name.rpartition(".")[2] == given.rpartition(".")[2] else None


def _own_targets(model: Transformer) -> Iterator[tuple[str, _Target]]:
    for piece in weight_slices(model):
        yield piece.name, piece
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            for part, rows, outputs in layer.bands():
                yield f"{part.name}.weight", _Band(layer, part, rows, outputs.start)


def _stock_targets(model: nn.Module) -> Iterator[tuple[str, _Target]]:
    packed = {path: layer for path, layer in model.named_modules() if isinstance(layer, PackedLinear)}
    for name, tensor in model.state_dict().items():
        path, _, attribute = name.rpartition(".")
        if path not in packed or attribute == "bias":
            yield name, WeightSlice(name, tuple(tensor.shape), (), tensor)
    for path, layer in packed.items():
        for part, rows, outputs in layer.bands():
            yield f"{path}.weight", _Band(layer, part, rows, outputs.start)
