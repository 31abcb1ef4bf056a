"""The tensors of safetensors files, as they are stored or at the values that they stand for."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.weight_files import open_safetensors
from calotype.layers.packing import Format, Packed

Where = tuple[slice, ...]
"""Bounds on a tensor's first axes, with no step."""

_NARROW_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "I8": torch.int8}
_WEIGHT_SCALES = ("weight_scale", "scale_weight")
_INPUT_SCALES = ("input_scale", "scale_input")
_DESCRIPTOR = "comfy_quant"
_PREFIX = re.compile(r"^(model\.)?(diffusion_model\.)?")
_MARKER = "scaled_fp8"
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_USUAL_ROTATION = 256
_OTHER_FORMATS = {
    "bitsandbytes": r"\.(quant_state\.bitsandbytes\w+|absmax|SCB)$",
    "NVFP4": r"\.weight_scale_2$",
    "SVDQuant, GPTQ or AWQ": r"\.qweight$",
    "block-scaled FP8": r"\.weight_scale_inv$",
}
ADVICE = "use a bf16, FP8, ComfyUI int8 or GGUF file"


class Header(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class _Encoding(NamedTuple):
    """A weight is its stored values times the tensor `scale`, and then rotated in groups of `rotation` inputs."""

    scale: str
    rotation: int | None


class StoredTensors:
    """`headers` lists the tensors, without the scales and descriptors that say how to read them.

    `input_scales` names those by which the file's makers would round activations. They are not used.
    Unless it is to `keep_open`, a file is mapped anew for each tensor, so that its pages never pile up.
    """

    def __init__(self, paths: Sequence[Path], *, keep_open: bool = False) -> None:
        self._open = functools.cache(_open) if keep_open else _open
        self._all: dict[str, Header] = {}
        self.metadata: dict[str, str] = {}
        for path in paths:
            with open_safetensors(path) as file:
                self.metadata |= file.metadata() or {}
                for name in file.keys():  # noqa: SIM118
                    piece = file.get_slice(name)
                    self._all[name] = Header(path, tuple(piece.get_shape()), piece.get_dtype())
        self._sort_headers()

    def _sort_headers(self) -> None:
        self._refuse_other_formats()
        self.headers = {name: header for name, header in self._all.items() if name.rpartition(".")[2] != _MARKER}
        self.input_scales: list[str] = []
        self._encodings: dict[str, _Encoding] = {}
        for name in self._all:
            if name.endswith(".weight"):
                self._take_companions(name.removesuffix(".weight"))

    @property
    def is_quantised(self) -> bool:
        return bool(self._encodings) or any(header.dtype in _NARROW_DTYPES for header in self.headers.values())

    def unscaled_among_scaled(self) -> list[str]:
        narrow = [name for name, header in self.headers.items() if header.dtype in _NARROW_DTYPES]
        return [name for name in narrow if name not in self._encodings] if self._encodings else []

    def format_of(self, name: str) -> Format | None:
        """None for a tensor that is no quantised matrix."""
        header = self._all[name]
        if header.dtype not in _NARROW_DTYPES or len(header.shape) != 2:
            return None
        rotation = self._encodings[name].rotation if name in self._encodings else None
        if rotation is None:
            return Format(_NARROW_DTYPES[header.dtype])
        return Format(_NARROW_DTYPES[header.dtype], rotation, rotation, is_rotated=True)

    def read_packed(self, name: str, where: Where) -> Packed:
        """These rows and columns of a tensor that has a format. The columns must be whole groups."""
        form = self.format_of(name)
        assert form is not None
        codes = self._read_stored(name, where).view(torch.uint8)
        return Packed(form, codes, self._scales(name, where).expand(len(codes))[:, None])

    def read(self, name: str, where: Where = ()) -> Tensor:
        """Only `where` is read. A quantised tensor comes as float32, and any other as it is stored."""
        if form := self.format_of(name):
            packed_where, wanted = whole_groups(where, self._all[name].shape, form.group)
            return self.read_packed(name, packed_where).widen(torch.float32)[:, wanted]
        values = self._read_stored(name, where)
        if name in self._encodings:
            return values.float() * self._scales(name, where).view(-1, *[1] * (values.ndim - 1))
        return values.float() if self._all[name].dtype in _NARROW_DTYPES else values

    def _scales(self, name: str, where: Where) -> Tensor:
        """One for all, or one for each row of `where`."""
        if name not in self._encodings:
            return torch.ones(1)
        scales = self._read_stored(self._encodings[name].scale, ()).float().view(-1)
        return scales if len(scales) == 1 else scales[where[:1]]

    def _read_stored(self, name: str, where: Where) -> Tensor:
        file = self._open(self._all[name].path)
        return file.get_slice(name)[where] if where else file.get_tensor(name)

    def _refuse_other_formats(self) -> None:
        for kind, pattern in _OTHER_FORMATS.items():
            if name := next(filter(re.compile(pattern).search, self._all), None):
                raise self._unreadable(name, kind)

    def _take_companions(self, layer: str) -> None:
        """Take a layer's scales and descriptor out of `headers`, and learn from them how its weight is encoded."""
        name = f"{layer}.weight"
        header = self._all[name]
        scale = self._take(layer, _WEIGHT_SCALES)
        if input_scale := self._take(layer, _INPUT_SCALES):
            self.input_scales.append(input_scale)
        descriptor = self._descriptor(layer)
        if descriptor is not None and descriptor.get("format") not in _FORMATS:
            raise self._unreadable(name, f"ComfyUI's format {descriptor.get('format')!r}")
        if header.dtype[0] in "IU" and (header.dtype != "I8" or descriptor is None or scale is None):
            raise self._unreadable(name, f"{header.dtype} integers that nothing in the file describes")
        if scale is None:
            return
        if self._all[scale].dtype[0] in "IU" or self._all[scale].shape not in _scale_shapes(header.shape[0]):
            raise self._unreadable(name, f"scales of shape {self._all[scale].shape}, neither one nor one for each row")
        self._encodings[name] = _Encoding(scale, self._rotation(name, descriptor or {}))

    def _take(self, layer: str, kinds: Sequence[str]) -> str | None:
        """The name of the layer's tensor of one of these kinds, which leaves `headers`."""
        for name in (f"{layer}.{kind}" for kind in kinds):
            if name in self.headers:
                del self.headers[name]
                return name
        return None

    def _descriptor(self, layer: str) -> dict[str, Any] | None:
        """ComfyUI describes a quantised layer in a tensor of JSON or, for all layers, in the file's metadata."""
        try:
            if name := self._take(layer, [_DESCRIPTOR]):
                descriptor = json.loads(bytes(self._read_stored(name, ()).tolist()))
            else:
                descriptor = self._described_layers.get(_PREFIX.sub("", layer))
            if isinstance(descriptor, str):
                return {"format": descriptor}
            return descriptor and descriptor | descriptor.get("params", {})
        except (ValueError, TypeError, AttributeError) as error:
            raise self._unreadable(f"{layer}.weight", f"a format whose description is damaged: {error}") from error

    @functools.cached_property
    def _described_layers(self) -> dict[str, Any]:
        layers = json.loads(self.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        return {_PREFIX.sub("", name): entry for name, entry in layers.items()}

    def _rotation(self, name: str, descriptor: dict[str, Any]) -> int | None:
        if not descriptor.get("convrot"):
            return None
        size = descriptor.get("convrot_groupsize", _USUAL_ROTATION)
        shape = self._all[name].shape
        is_narrow = self._all[name].dtype in _NARROW_DTYPES
        if size not in (4, 16, 64, 256, 1024) or not is_narrow or len(shape) != 2 or shape[1] % size:
            raise self._unreadable(name, f"a rotation in groups of {size}, which its shape {shape} does not allow")
        return int(size)

    def _unreadable(self, name: str, kind: str) -> InvalidRequestError:
        return InvalidRequestError(f"{name} in {self._all[name].path} is quantised with {kind}; {ADVICE}")


class TensorsInMemory(StoredTensors):
    """Tensors that no file holds. `where` is what errors call them."""

    def __init__(self, tensors: Mapping[str, Tensor], where: Path) -> None:
        self._tensors = tensors
        self._all = {name: Header(where, tuple(tensor.shape), _kind_of(tensor)) for name, tensor in tensors.items()}
        self.metadata = {}
        self._sort_headers()

    def _read_stored(self, name: str, where: Where) -> Tensor:
        return self._tensors[name][where]


def _kind_of(tensor: Tensor) -> str:
    """As a header would name its dtype, except that no integers pass for codes."""
    return f"F{8 * tensor.itemsize}" if tensor.is_floating_point() else "INT"


def whole_groups(where: Where, shape: tuple[int, ...], group: int) -> tuple[Where, slice]:
    """The least part of a matrix that has `where` and cuts through no group, and the wanted columns within it."""
    rows = where[0] if where else slice(0, shape[0])
    columns = where[1] if len(where) > 1 else slice(0, shape[1])
    start = columns.start - columns.start % group
    stop = columns.stop + -columns.stop % group
    return (rows, slice(start, stop)), slice(columns.start - start, columns.stop - start)


def _open(path: Path) -> Any:
    return open_safetensors(path, "pt")


def _scale_shapes(rows: int) -> tuple[tuple[int, ...], ...]:
    return (), (1,), (1, 1), (rows,), (rows, 1)
