"""One component's tensors under diffusers' names, whichever layout its files have."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from calotype.config import is_encoder
from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.weight_files import is_gguf
from calotype.layers.packing import Format, Packed, joined
from calotype.loader.gguf_tensors import GGUFTensors
from calotype.loader.layouts import resemblance, table_of
from calotype.loader.names import Section, list_names
from calotype.loader.stored import StoredTensors, Where
from calotype.loader.vae_names import VAE_CLASSES, vae_name

Warn = Callable[[str], None]
Stored = StoredTensors | GGUFTensors

# How a file that holds several components, or was cut from one, marks each. ComfyUI names encoders by their kind.
_DENOISER_PREFIX = r"(model\.)?diffusion_model\.|transformer\.|unet\."
_VAE_PREFIX = r"vae\.|first_stage_model\."
_CLIP_PREFIXES = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}


class _Source(NamedTuple):
    stored_name: str
    section: Section


class ComponentFiles:
    """`shapes` lists the tensors. `where` is what an error should name: the single file, or else the folder.

    Both it and the `stored` tensors are the checkpoint's, unless others are given.
    """

    def __init__(
        self, checkpoint: Checkpoint, component: str, stored: Stored | None = None, where: Path | None = None
    ) -> None:
        self.component = component
        self.where = where or checkpoint.single_file(component) or checkpoint.locate(component)
        self.stored = stored or open_stored(checkpoint.weight_files(component))
        self._is_replaced = component in checkpoint.components
        class_name = checkpoint.index[component][1]
        self.table = table_of(class_name)
        vae_config = checkpoint.config(component) if class_name in VAE_CLASSES else None

        prefix = _prefix(component, class_name)
        self.own_names = _without_prefix(list(self.stored.headers), prefix, may_hold_others=self.where.is_file())
        """By their stored names, this component's tensors without their prefix. Any others are another component's."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._sources: dict[str, _Source] = {}
        for stored_name, name in self.own_names.items():
            shape = self.stored.headers[stored_name].shape
            for section in self.table.tensor_sections(name if vae_config is None else vae_name(name, vae_config)):
                if section.name in self._sources:
                    twin = self._sources[section.name].stored_name
                    raise InvalidRequestError(f"{self.where} has {section.name} twice, as {twin} and as {stored_name}")
                self._sources[section.name] = _Source(stored_name, section)
                self.shapes[section.name] = shape and (section.length(shape[0]), *shape[1:])
                if section.folds:
                    self.shapes[section.name] = (section.folds, math.prod(shape) // section.folds)

    def stored_name(self, name: str) -> str:
        return self._sources[name].stored_name

    def format_of(self, name: str) -> Format | None:
        return self.stored.format_of(self.stored_name(name))

    def read(self, name: str, where: Where = ()) -> Tensor:
        """Only `where` is read from the file."""
        if self._sources[name].section.folds:
            return self.stored.read(self.stored_name(name)).reshape(self.shapes[name])[where]
        pieces = [self.stored.read(self.stored_name(name), piece) for piece in self._stored_pieces(name, where)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def read_packed(self, name: str, where: Where) -> Packed:
        pieces = [self.stored.read_packed(self.stored_name(name), piece) for piece in self._stored_pieces(name, where)]
        return joined(pieces, dim=0)

    def _stored_pieces(self, name: str, where: Where) -> list[Where]:
        """Where the stored tensor has the rows of `where`, in their order."""
        stored_name, section = self._sources[name]
        if section == Section(section.name):
            return [where]
        wanted = where[0] if where else slice(0, self.shapes[name][0])
        pieces = []
        passed = 0
        for band in section.bands(self.stored.headers[stored_name].shape[0]):
            if rows := band[max(0, wanted.start - passed) : max(0, wanted.stop - passed)]:
                pieces.append((slice(rows.start, rows.stop), *where[1:]))
            passed += len(band)
        return pieces

    def warn_of_unused(self, warn: Warn) -> None:
        """Name what the files hold beside the component's weights, or seem to lack."""
        if others := self.stored.headers.keys() - self.own_names.keys():
            warn(f"only the {self.component} is taken from {self.where}, which leaves out {list_names(others)}")
        if scales := self.stored.input_scales:
            warn(f"activations get no fixed scales, so those in {self.where} are not used: {list_names(scales)}")
        if unscaled := self.stored.unscaled_among_scaled():
            warn(f"{self.where} has scales for other FP8 weights, but none for {list_names(unscaled)}, which get 1")

    def misfit(self, complaint: str, advice: str = "the weights and the config do not belong together") -> Exception:
        """The error for files that are not what the component's config describes."""
        if any(re.search(r"\.(lora_|lokr_)", name) for name in self.stored.headers):
            advice = "it is a LoRA, so pass it as lora or merged_lora"
        elif self._is_replaced:
            hint = resemblance(self.stored.headers)
            if is_encoder(self.component):
                hint = hint.replace("a text encoder", "another text encoder")
            advice = f"it cannot be this checkpoint's {self.component}{hint}"
        return InvalidRequestError(f"{self.where} {complaint}; {advice}")

    def lacks(self, name: str) -> Exception:
        return self.misfit(f"lacks the tensor {name}", "download the checkpoint again")


def open_stored(paths: Sequence[Path]) -> Stored:
    return GGUFTensors(paths[0]) if is_gguf(paths[0]) else StoredTensors(paths)


def _prefix(component: str, class_name: str) -> str:
    if component == "vae":
        return _VAE_PREFIX
    if component.startswith(("transformer", "unet")):
        return _DENOISER_PREFIX
    kind = _CLIP_PREFIXES.get(component, "clip_l") if "CLIP" in class_name else r"(?!clip_)\w+"
    return rf"text_encoders\.{kind}\.transformer\."


def _without_prefix(names: list[str], prefix: str, *, may_hold_others: bool) -> dict[str, str]:
    """Those that have the prefix. If none has, or only some in a folder, it is a part of the model's own names."""
    own = {name: name[match.end() :] for name in names if (match := re.match(prefix, name))}
    if own and (may_hold_others or len(own) == len(names)):
        return own
    return {name: name for name in names}
