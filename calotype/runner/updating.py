"""One rank's part in `update_weights`."""

from pathlib import Path

import torch

from calotype.errors import CalotypeError, InvalidRequestError, describe
from calotype.inputs.update_files import check_unchanged
from calotype.ipc import weights
from calotype.loader.component_files import ComponentFiles, open_stored
from calotype.loader.components import Loader
from calotype.loader.rewriting import Rewrite
from calotype.loader.stored import TensorsInMemory
from calotype.models.base.family import Family
from calotype.runner import device as devices
from calotype.runner.residency import Residency
from calotype.weight_update import WeightUpdate

_GIVEN_TENSORS = Path("the source")


class HalfUpdatedError(CalotypeError):
    """The worker's weights are of no version, so another must take its place."""


class WeightUpdater:
    """In each method, `device` is where the weights are unless they are offloaded."""

    def __init__(self, loader: Loader, family: Family, residency: Residency) -> None:
        self._loader = loader
        self._family = family
        self._residency = residency

    def check(self, update: WeightUpdate, device: torch.device) -> dict[str, str]:
        """Changes no weight and reads no value. Returns the source's names of the tensors, by the model's own."""
        components = self._family.lora_components()
        if self._loader.is_leader and update.component not in components:
            offered = ", ".join(map(repr, components))
            raise InvalidRequestError(f"component must be one of {offered}, not {update.component!r}")
        if update.component not in components:  # an encoder, which only the leader has
            return {}
        is_single_file = self._loader.checkpoint.single_file(update.component) is not None
        if not is_single_file and self._loader.checkpoint.config(update.component).get("quantization_config"):
            raise InvalidRequestError(f"a library has quantised the {update.component}, so it cannot be updated")
        self._family.use_loras(())  # a pipeline's own loader renames the layers that it adapts
        files = self._open(update)
        rewrite = Rewrite(self._loader, components[update.component], files, device)
        if self._loader.is_leader:
            rewrite.check_unused()
        return {name: files.stored_name(given) for name, given in rewrite.names.items()}

    def apply(self, update: WeightUpdate, device: torch.device) -> None:
        """No request may be running, and the update must have passed `check`."""
        try:
            self._family.release_derived()
            if (model := self._family.lora_components().get(update.component)) is not None:
                self._residency.send_offloaded_home()
                devices.synchronize(device)  # uploads may still be reading the host's copies
                check_unchanged(update)
                Rewrite(self._loader, model, self._open(update), device).write()
                check_unchanged(update)
                devices.synchronize(device)  # the caller may change its tensors as soon as it has the answer
        except Exception as error:
            raise HalfUpdatedError(f"cannot apply the updated weights: {describe(error)}") from error

    def _open(self, update: WeightUpdate) -> ComponentFiles:
        checkpoint = self._loader.checkpoint
        if update.path is not None:
            paths = list(map(Path, update.files))
            where = paths[0] if len(paths) == 1 else paths[0].parent
            return ComponentFiles(checkpoint, update.component, open_stored(paths), where)
        try:
            tensors = weights.attach(update)
        except RuntimeError as error:
            raise InvalidRequestError(f"a worker cannot read the tensors ({error}); pass them on the CPU") from error
        return ComponentFiles(checkpoint, update.component, TensorsInMemory(tensors, _GIVEN_TENSORS), _GIVEN_TENSORS)
