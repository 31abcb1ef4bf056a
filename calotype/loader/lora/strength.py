"""A LoRA's alpha, where it is not kept in a tensor beside the layer."""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from calotype.inputs.lora_files import PEFT_CONFIG, PEFT_NAME, peft_config
from calotype.inputs.weight_files import read_json
from calotype.loader.lora.keys import DENOISER, FileLayer, split_prefix

# Others, such as PiSSA, train beside altered base weights.
_PLAIN_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal")
_PEFT_DEFAULT = 8


class Strengths:
    """From PEFT's config, in the file's metadata or in its folder, and else from a plain entry of the metadata."""

    def __init__(
        self,
        path: Path,
        metadata: Mapping[str, str],
        layers: Collection[FileLayer],
        components: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        has_alpha_tensors = any("alpha" in layer.keys for layer in layers)
        self._metadata = {} if has_alpha_tensors else metadata
        self._warn = functools.cache(warn)  # each once
        self._configs: dict[str, dict[str, Any]] = {}
        for name, value in _peft_metadata(metadata).items():
            component, option = split_prefix(name, components)
            self._configs.setdefault(component, {})[option] = value
        self._of_folder: dict[str, Any] = {}
        if self._configs:
            return
        if config_file := peft_config(path):
            self._of_folder = read_json(config_file)
        elif path.with_name(PEFT_CONFIG).exists() and not has_alpha_tensors:
            warn(f"the {PEFT_CONFIG} beside it is not read; if it is this file's, name the file {PEFT_NAME}")

    def scale(self, layer: FileLayer, rank: int | None) -> float:
        """Alpha over rank. Only a LoKr can have no `rank`."""
        config = self._configs.get(layer.component) or self._of_folder
        if not config and layer.component == "transformer_2":
            config = self._configs.get(DENOISER, {})
        if config.keys() & {"r", "lora_alpha"}:
            return _scale_by_peft(config, layer.layer, rank)
        if rank is None:
            return 1.0
        if alpha := self._metadata.get("lora_alpha") or self._metadata.get("alpha"):
            return float(alpha) / rank
        alpha = self._metadata.get("ss_network_alpha", "")
        if not re.fullmatch(r"\d+(\.\d*)?", alpha) or float(alpha) == rank:
            return 1.0
        if ".lora_down." in layer.keys.get("down", ""):
            return float(alpha) / rank
        # Tools that convert kohya's files rename the factors and multiply its alpha in, and some keep its metadata.
        self._warn(f"its ss_network_alpha of {alpha} is taken to be in its factors; if not, scale it by {alpha}/rank")
        return 1.0


def _peft_metadata(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get("lora_adapter_metadata") or "{}"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its metadata's lora_adapter_metadata is no JSON object ({error})") from error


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
