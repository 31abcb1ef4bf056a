"""Which expert a LoRA is for. Wan 2.2's come in pairs of files with the same keys, so only their names tell."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from calotype.inputs.hub import folder_name
from calotype.loader.lora.keys import DENOISER
from calotype.request import LoRAFile

_EXPERT_OF_WORD = {"high": "transformer", "low": "transformer_2"}
_DENOISERS = ("transformer", "unet", "transformer_2")
_ADVICE = "pass {'path': ..., 'target': 'transformer'} or 'transformer_2' to choose"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def choose_denoiser(
    file: LoRAFile, components: Collection[str], named: Collection[str], warn: Callable[[str], None]
) -> str:
    """The component for the keys that name none. `named` has the components of all the file's keys."""
    denoisers = [name for name in _DENOISERS if name in components] or list(components)[:1]
    if not denoisers:
        raise ValueError("this model takes no LoRAs")
    if file.target is not None and file.target not in denoisers:
        raise ValueError(f"its target is {file.target!r}, and this model has only {' and '.join(denoisers)}")
    if "transformer_2" in named:
        if file.target == "transformer" or (file.target is not None and DENOISER in named):
            raise ValueError("its keys name their experts, so it takes no other target")
        return denoisers[0]
    if file.target is not None or "transformer_2" not in denoisers:
        return file.target or denoisers[0]

    path = Path(file.path)
    by_file = expert_named(path.stem)
    by_folder = expert_named(folder_name(path.parent))
    expert = by_file or by_folder
    if expert is not None and expert not in denoisers:
        raise ValueError(f"by its name it is for the expert {expert}, which this checkpoint lacks")
    if expert is None and len(denoisers) > 1:
        warn(f"it goes to the high-noise expert alone, as its name and its folder's show none; {_ADVICE}")
    elif by_folder not in (None, expert):
        warn(f"it goes to {expert} by its name, though its folder's name says {by_folder}; {_ADVICE}")
    return expert or denoisers[0]


def expert_named(name: str) -> str | None:
    """The one that "high" or "low" stands for. If a name has both, one that "noise" follows decides."""
    words = " ".join(_WORD.findall(name)).lower()
    for pattern in (r"\b(high|low) ?noise\b", r"\b(high|low)\b"):
        named = set(re.findall(pattern, words))
        if len(named) == 1:
            return _EXPERT_OF_WORD[named.pop()]
    return None
