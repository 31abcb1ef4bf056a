"""Loading a class of diffusers or transformers: an encoder, a VAE, or a denoiser for the adapter."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import accelerate
import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.shards import Alone
from calotype.loader.assembly import Assembly, is_of_transformers, role_of
from calotype.loader.component_files import ComponentFiles, Warn
from calotype.loader.names import OwnNames, list_names
from calotype.loader.quantiser import Quantiser, Role
from calotype.loader.stand_ins import BlankWeights, GivenWeights, HeaderWeights
from calotype.loader.weights import Weights

_CPU = torch.device("cpu")

W = TypeVar("W", bound=Weights)


@dataclass(frozen=True)
class StockLoader:
    """A tensor that is missing is an error unless its name starts with one of `optional`. A spare one is warned of.

    The weights of the modules at the paths `offloaded` go to the host, and those at `dropped` may be left None.
    """

    stock: Any
    checkpoint: Checkpoint
    component: str
    device: torch.device
    dtype: torch.dtype
    warn: Warn
    optional: tuple[str, ...]
    quantiser: Quantiser
    offloaded: Collection[str]
    dropped: Collection[str]

    def load(self) -> Any:
        """The library opens a folder as it would have saved it, or with its own quantisation. The rest is read here."""
        quantises = self.quantiser.method is not None and role_of(self.component) is not Role.SENSITIVE
        if self._is_quantised_by_a_library():
            if quantises:
                self.warn(f"the {self.component} keeps the quantisation that it was saved with")
            return self._from_folder(None, self.device)
        weights = self._weights(Weights)
        files = weights.files
        is_plain = self._is_usual_folder() and not files.stored.is_quantised
        is_plain = is_plain and files.shapes.keys() == files.stored.headers.keys()
        if is_plain and not quantises and not self.offloaded and not self.dropped:
            return self._from_folder(files, self.device)

        files.warn_of_unused(self.warn)
        model = self._empty_model()
        names = _names_in(files.shapes, model)
        if _has_other_names(files, names, model):
            if is_plain:  # the library knows how it has renamed its layers since
                return self._from_tensors(self._from_folder(files, _CPU).state_dict(), files, model)
            if converter := _converter(self.stock):
                return self._from_tensors(self._convert(files, converter, model), files, model)
        self._warn_of_spare(set(map(files.stored_name, files.shapes.keys() - names.values())), files.where)
        return self._assemble(model, weights, names, files)

    def blank(self) -> Any:
        """A model of the size that `load` would give it, without values. Of its files only the headers are read."""
        model = self._empty_model()
        if self._is_quantised_by_a_library():
            return self._of_the_files_size(model)
        weights = self._weights(BlankWeights)
        names = {name: name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        names |= {own: name for own, name in _names_in(weights.stored_names(), model).items() if own in names}
        self._fill(model, weights, names)
        return model

    def check_header(self) -> None:
        """On the meta device, refuse a single file that `load` would refuse for its names or shapes."""
        weights = self._weights(HeaderWeights)
        files = weights.files
        model = self._empty_model()
        names = _names_in(files.shapes, model)
        if _has_other_names(files, names, model) and (converter := _converter(self.stock)):
            blanks = {name: torch.empty(files.stored.headers[name].shape, device="meta") for name in files.own_names}
            self._from_tensors(_converted(blanks, converter, model, files), files, model)
        else:
            self._assemble(model, weights, names, files)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the whole model, by its config alone."""
        return {name: tuple(tensor.shape) for name, tensor in self._empty_model().state_dict().items()}

    def _is_usual_folder(self) -> bool:
        return self.checkpoint.single_file(self.component) is None and self.checkpoint.entry(self.component) is not None

    def _is_quantised_by_a_library(self) -> bool:
        return self._is_usual_folder() and bool(self.checkpoint.config(self.component).get("quantization_config"))

    def _weights(self, kind: type[W]) -> W:
        return kind(self.checkpoint, self.component, self.device, self.dtype, Alone(), self.quantiser)

    def _from_folder(self, files: ComponentFiles | None, device: torch.device) -> Any:
        folder = self.checkpoint.locate(self.component)
        entry = self.checkpoint.entry(self.component)
        model, report = self.stock.from_pretrained(
            folder,
            variant=entry and entry.variant,
            use_safetensors=True,
            dtype=self.dtype,
            device_map=None if device.type == "cpu" else {"": device},
            output_loading_info=True,
        )
        if name := self._first_required(report["missing_keys"]):
            raise files.lacks(name) if files else InvalidRequestError(f"{folder} lacks the tensor {name}")
        unused = set(report["unexpected_keys"])
        for pattern in model._keys_to_ignore_on_load_unexpected or ():  # which the libraries leave out of the report
            unused |= {name for name in (files.shapes if files else ()) if re.search(pattern, name)}
        self._warn_of_spare(unused - model.state_dict().keys(), folder)
        return model

    def _empty_model(self) -> Any:
        folder = self.checkpoint.locate(self.component)
        with accelerate.init_empty_weights():
            if not is_of_transformers(self.stock):
                return self.stock.from_config(self.checkpoint.config(self.component))
            model = self.stock(self.stock.config_class.from_pretrained(folder, dtype=self.dtype))
        model.tie_weights()
        if model.can_generate() and (folder / "generation_config.json").exists():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
        return model

    def _from_tensors(self, tensors: Mapping[str, Tensor], files: ComponentFiles, model: Any) -> Any:
        weights = self._weights(GivenWeights)
        weights.tensors = tensors
        return self._assemble(model, weights, {name: name for name in tensors}, files)

    def _assemble(self, model: Any, weights: Weights, names: Mapping[str, str], files: ComponentFiles) -> Any:
        if lacking := self._first_required(self._fill(model, weights, names)):
            raise files.lacks(lacking)
        return model

    def _fill(self, model: Any, weights: Weights, names: Mapping[str, str]) -> set[str]:
        """Returns the model's names of the tensors that `names` lacks."""
        wanted = {own: name for own, name in names.items() if own.rpartition(".")[0] not in self.dropped}
        return Assembly(model, weights, wanted, role_of(self.component), self.offloaded).fill() - names.keys()

    def _convert(self, files: ComponentFiles, converter: Any, model: Any) -> dict[str, Tensor]:
        """By diffusers' converter, for names that no table has. It returns views, and drops what it does not know."""
        stored = {name: self._read_for_converter(files, name) for name in files.own_names}
        tensors = _converted(stored, converter, model, files)
        if sum(map(torch.numel, tensors.values())) < sum(map(torch.numel, stored.values())):
            kept = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
            gone = [name for name, tensor in stored.items() if tensor.untyped_storage().data_ptr() not in kept]
            self.warn(
                f"diffusers' converter does not use all of {files.where}; what it drops is among {list_names(gone)}"
            )
        return tensors

    def _read_for_converter(self, files: ComponentFiles, name: str) -> Tensor:
        """A quantised tensor is read as float32, and all of them at once would not fit that way."""
        tensor = files.stored.read(name)
        return tensor.to(self.dtype) if files.stored.format_of(name) else tensor

    def _of_the_files_size(self, model: Any) -> Any:
        """Only the library knows its layers, so one buffer stands for all. It cannot be offloaded."""
        for parameter in model.parameters():
            parameter.data = parameter.new_empty(0)
        size = sum(file.stat().st_size for file in self.checkpoint.weight_files(self.component))
        getattr(model, "base_model", model).register_buffer(
            "stored", torch.empty(size, dtype=torch.uint8, device="meta")
        )
        return model

    def _first_required(self, missing: Collection[str]) -> str | None:
        return min((name for name in missing if not name.startswith(self.optional)), default=None)

    def _warn_of_spare(self, names: Collection[str], where: object) -> None:
        if names:
            self.warn(f"{self.stock.__name__} has no use for these tensors of {where}: {list_names(names)}")


def _names_in(stored: Collection[str], model: Any) -> dict[str, str]:
    """By the model's own name of a tensor, the one among `stored`."""
    own_names = OwnNames(model.state_dict())
    return {own: name for name in stored if (own := own_names.find(name))}


def _has_other_names(files: ComponentFiles, matched: Mapping[str, str], model: Any) -> bool:
    return len(matched) < min(len(model.state_dict()), len(files.shapes))


def _converted(stored: Mapping[str, Tensor], converter: Any, model: Any, files: ComponentFiles) -> dict[str, Tensor]:
    try:
        converted = converter(checkpoint=dict(stored), config=model.config)
    except KeyError as error:
        raise files.lacks(error.args[0]) from error
    except IndexError as error:  # it has looked for the last of some blocks
        raise files.misfit("lacks the model's blocks") from error
    return {name: converted[name] for name in model.state_dict() if name in converted}


def _converter(stock: Any) -> Any:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return SINGLE_FILE_LOADABLE_CLASSES.get(stock.__name__, {}).get("checkpoint_mapping_fn")
