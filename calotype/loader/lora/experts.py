"""Which expert a LoRA is for. Wan 2.2's come in pairs of files with the same keys, so only their names tell."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from calotype.inputs.hub import folder_name
from calotype.request import LoRAFile

_EXPERT_OF_WORD = {"high": "transformer", "low": "transformer_2"}
_DENOISERS = ("transformer", "unet", "transformer_2")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def choose_denoiser(
    file: LoRAFile, components: Collection[str], names_second: bool, warn: Callable[[str], None]
) -> str:
    """The component for the keys that name none. `names_second` is whether other keys name the second expert."""
    denoisers = [name for name in _DENOISERS if name in components] or list(components)[:1]
    if not denoisers:
        raise ValueError("this model takes no LoRAs")
    if file.target is not None and file.target not in denoisers:
        raise ValueError(f"its target is {file.target!r}, and this model has only {' and '.join(denoisers)}")
    if file.target is not None and names_second and file.target != "transformer_2":
        raise ValueError(f"its target is {file.target!r}, and its keys name transformer_2")
    if file.target is not None or names_second or "transformer_2" not in denoisers:
        return file.target or denoisers[0]

    path = Path(file.path)
    expert = _expert_named(path.stem) or _expert_named(folder_name(path.parent))
    if expert is None and len(denoisers) > 1:
        warn(
            "it goes to the high-noise expert alone, as neither its name nor its folder's says 'high' or 'low'; "
            "pass {'path': ..., 'target': 'transformer'} or 'transformer_2' to choose"
        )
    if expert is not None and expert not in denoisers:
        raise ValueError(f"by its name it is for the expert {expert}, which this checkpoint lacks")
    return expert or denoisers[0]


def _expert_named(name: str) -> str | None:
    words = {word.lower().removesuffix("noise") for word in _WORD.findall(name)}
    named = words & _EXPERT_OF_WORD.keys()
    return _EXPERT_OF_WORD[named.pop()] if len(named) == 1 else None
