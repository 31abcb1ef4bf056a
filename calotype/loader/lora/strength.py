"""A LoRA's alpha, where it is not kept in a tensor beside the layer."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from calotype.inputs.lora_files import peft_config
from calotype.inputs.weight_files import read_json
from calotype.loader.lora.keys import DENOISER, FileLayer, split_prefix

# Others, such as PiSSA, train beside altered base weights.
_PLAIN_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")
_PEFT_DEFAULT = 8


class Strengths:
    """From PEFT's config, in the file's metadata or in its folder, and else from a plain entry of the metadata."""

    def __init__(self, path: Path, metadata: Mapping[str, str], has_alpha_tensors: bool) -> None:
        self._metadata = {} if has_alpha_tensors else metadata
        self._configs: dict[str, dict[str, Any]] = {}
        for name, value in json.loads(metadata.get("lora_adapter_metadata") or "{}").items():
            component, option = split_prefix(name, ())
            self._configs.setdefault(component, {})[option] = value
        config_file = peft_config(path)
        self._of_folder = read_json(config_file) if config_file and not self._configs else {}

    def scale(self, layer: FileLayer, rank: int | None) -> float:
        """Alpha over rank. Only a LoKr can have no `rank`."""
        config = self._configs.get(layer.component) or self._of_folder
        if not config and layer.component == "transformer_2":
            config = self._configs.get(DENOISER, {})
        if config.keys() & {"r", "lora_alpha"}:
            return _scale_by_peft(config, layer.layer, rank)
        alpha = self._metadata.get("lora_alpha") or self._metadata.get("alpha")
        # Tools that convert kohya's files multiply its alpha in and keep its metadata. They also rename the factors.
        if alpha is None and ".lora_down." in layer.keys.get("down", ""):
            alpha = self._metadata.get("ss_network_alpha")
        return 1.0 if rank is None or alpha in (None, "None", "Dynamic") else float(alpha) / rank


def _scale_by_peft(config: Mapping[str, Any], layer: str, rank: int | None) -> float:
    def setting(option: str, exceptions: str) -> float:
        for pattern, value in (config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
        return config.get(option, _PEFT_DEFAULT)

    if (method := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISERS:
        raise ValueError(f"it was trained with init_lora_weights={method!r}; convert it to a plain LoRA first")
    stated = setting("r", "rank_pattern")
    if rank not in (stated, None):
        raise ValueError(f"{layer} has rank {rank} where its PEFT config says {stated}")
    alpha = setting("alpha" if config.get("peft_type") == "LOKR" else "lora_alpha", "alpha_pattern")
    return alpha / math.sqrt(stated) if config.get("use_rslora") else alpha / stated
