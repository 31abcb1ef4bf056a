"""Loading a class of diffusers or transformers: an encoder, a VAE, or a denoiser for the adapter."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import accelerate
import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.component_files import ComponentFiles, Warn
from calotype.loader.names import OwnNames, list_names


@dataclass(frozen=True)
class StockLoader:
    """A tensor that is missing is an error unless its name starts with one of `optional`. A spare one is warned of."""

    stock: Any
    checkpoint: Checkpoint
    component: str
    device: torch.device
    dtype: torch.dtype
    warn: Warn
    optional: tuple[str, ...] = ()

    def load(self) -> Any:
        """The library opens a folder as it would have saved it, or with its own quantisation. The rest is read here."""
        is_folder = self.checkpoint.single_file(self.component) is None
        is_usual = is_folder and self.checkpoint.entry(self.component) is not None
        if is_usual and self.checkpoint.config(self.component).get("quantization_config"):
            return self._from_folder(None)
        files = ComponentFiles(self.checkpoint, self.component)
        if is_usual and not files.stored.is_quantised and files.shapes.keys() == files.stored.headers.keys():
            return self._from_folder(files)
        files.warn_of_unused(self.warn)
        return self._from_files(files)

    @property
    def _is_of_transformers(self) -> bool:
        return not hasattr(self.stock, "load_config")

    def _from_folder(self, files: ComponentFiles | None) -> Any:
        folder = self.checkpoint.locate(self.component)
        entry = self.checkpoint.entry(self.component)
        model, report = self._from_pretrained(folder, variant=entry and entry.variant, use_safetensors=True)
        if name := self._first_required(report["missing_keys"]):
            raise files.lacks(name) if files else InvalidRequestError(f"{folder} lacks the tensor {name}")
        unused = set(report["unexpected_keys"])
        for pattern in model._keys_to_ignore_on_load_unexpected or ():  # which the libraries leave out of the report
            unused |= {name for name in (files.shapes if files else ()) if re.search(pattern, name)}
        self._warn_of_spare(unused - model.state_dict().keys(), folder)
        return model

    def _from_pretrained(self, folder: object, **options: Any) -> tuple[Any, dict[str, Any]]:
        device_map = None if self.device.type == "cpu" else {"": self.device}
        return self.stock.from_pretrained(
            folder, dtype=self.dtype, device_map=device_map, output_loading_info=True, **options
        )

    def _from_files(self, files: ComponentFiles) -> Any:
        """Each tensor goes straight to the device in its final type, and the model adopts it without a copy."""
        with accelerate.init_empty_weights():
            if self._is_of_transformers:
                model = self.stock(self.stock.config_class.from_pretrained(self.checkpoint.locate(self.component)))
            else:
                model = self.stock.from_config(self.checkpoint.config(self.component))
        wanted = model.state_dict()
        own_names = OwnNames(wanted)
        names = {own: name for name in files.shapes if (own := own_names.find(name))}
        if len(names) < min(len(wanted), len(files.shapes)) and (converter := _converter(self.stock)):
            tensors = self._convert(files, converter, model)
        else:
            self._warn_of_spare(set(map(files.stored_name, files.shapes.keys() - names.values())), files.where)
            tensors = {own: self._place(files.read(name), own, model) for own, name in names.items()}

        for name, tensor in tensors.items():
            if tensor.squeeze().shape != wanted[name].squeeze().shape:  # makers write a linear layer as a convolution
                raise files.misfit(
                    f"has {name} of shape {tuple(tensor.shape)} where config.json implies {tuple(wanted[name].shape)}"
                )
            tensors[name] = tensor.view(wanted[name].shape)
        if self._is_of_transformers:  # which ties its weights, and so knows best which are missing
            model, report = self._from_pretrained(None, config=model.config, state_dict=tensors)
            missing = report["missing_keys"]
        else:
            missing = model.load_state_dict(tensors, strict=False, assign=True).missing_keys
        if lacking := self._first_required(missing):
            raise files.lacks(lacking)
        return model.to(self.device)

    def _convert(self, files: ComponentFiles, converter: Any, model: Any) -> dict[str, Tensor]:
        """By diffusers' converter, for names that no table has. It returns views, and drops what it does not know."""
        stored = {name: self._place(files.stored.read(name), name, model) for name in files.own_names}
        try:
            converted = converter(checkpoint=dict(stored), config=model.config)
        except KeyError as error:
            raise files.lacks(error.args[0]) from error
        tensors = {name: converted[name].contiguous() for name in model.state_dict() if name in converted}
        if sum(map(torch.numel, tensors.values())) < sum(map(torch.numel, stored.values())):
            kept = {converted[name].untyped_storage().data_ptr() for name in tensors}
            gone = [name for name, tensor in stored.items() if tensor.untyped_storage().data_ptr() not in kept]
            self.warn(
                f"diffusers' converter does not use all of {files.where}; what it drops is among {list_names(gone)}"
            )
        return tensors

    def _place(self, tensor: Tensor, name: str, model: Any) -> Tensor:
        """Always a copy, or each weight would keep a mapping of the whole file."""
        if not tensor.is_floating_point():
            return tensor.to(self.device, copy=True)
        stays_wide = not set(model._keep_in_fp32_modules or ()).isdisjoint(name.split("."))
        if self._is_of_transformers and self.dtype != torch.float16:
            stays_wide = False
        return tensor.to(self.device, torch.float32 if stays_wide else self.dtype, copy=True)

    def _first_required(self, missing: Collection[str]) -> str | None:
        return min((name for name in missing if not name.startswith(self.optional)), default=None)

    def _warn_of_spare(self, names: Collection[str], where: object) -> None:
        if names:
            self.warn(f"{self.stock.__name__} has no use for these tensors of {where}: {list_names(names)}")


def _converter(stock: Any) -> Any:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return SINGLE_FILE_LOADABLE_CLASSES.get(stock.__name__, {}).get("checkpoint_mapping_fn")
