"""From the name that a file gives a layer to the one that diffusers gives it. `layouts.py` has the tables."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_WRAPPERS = re.compile(r"^((text_model|language_model|model)_)+")


class Section(NamedTuple):
    """diffusers' layer `name` is the rows from `start / total` to `stop / total` of a stored one.

    If it is `swapped`, its two halves are stored in the other order. With `folds`, it has that many rows, which are
    stored as one vector.
    """

    name: str
    start: int = 0
    stop: int = 1
    total: int = 1
    swapped: bool = False
    folds: int = 0

    def bands(self, stored_rows: int) -> list[range]:
        """The stored rows, in diffusers' order."""
        rows = range(stored_rows * self.start // self.total, stored_rows * self.stop // self.total)
        if self.swapped:
            return [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
        return [rows]

    def length(self, stored_rows: int) -> int:
        return sum(map(len, self.bands(stored_rows)))


Sections = tuple[Section, ...]


def fused(shares: Mapping[str, int]) -> Sections:
    """Layers that are stored one below the other, each with its share of the rows."""
    sections = []
    start = 0
    for name, share in shares.items():
        sections.append(Section(name, start, start + share, sum(shares.values())))
        start += share
    return tuple(sections)


def swapped(name: str) -> Sections:
    return (Section(name, swapped=True),)


def flat(name: str) -> str:
    """Trainers write dots as underscores, which no rule can turn back. So names are compared in that form."""
    return name.replace(".", "_")


def list_names(names: Collection[str]) -> str:
    """Tensors as a message names them."""
    first, *others = sorted(names)
    if len(others) < 3:
        return ", ".join([first, *others])
    return f"{first}, {others[len(others) // 2]}, {others[-1]} and {len(others) - 2} more"


@dataclass(frozen=True)
class NameTable:
    """One model's other names. On both sides of `entries`, braces stand for the number of a block.

    `siblings` matches those of diffusers' names that only some of the model's relatives have, or have at this shape.
    A LoRA may know only the first inputs of `input_layer`, which relatives widen to see a picture. `leftovers`
    matches tensors that published files have and that no forward reads.
    """

    entries: Mapping[str, str | Sections]
    siblings: str | None = None
    input_layer: str | None = None
    leftovers: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "entries", {flat(name): entry for name, entry in self.entries.items()})

    def sections(self, layer: str) -> Sections | None:
        """None if the table does not have the layer."""
        number = re.search(r"(?<=_)\d+(?=_)", flat(layer))
        pattern = flat(layer) if number is None else flat(layer).replace(f"_{number[0]}_", "_{}_", 1)
        entry = self.entries.get(flat(layer)) or self.entries.get(pattern)
        if entry is None:
            return None
        sections = (Section(entry),) if isinstance(entry, str) else entry
        return tuple(section._replace(name=section.name.format(number and number[0])) for section in sections)

    def tensor_sections(self, tensor: str) -> Sections:
        """As `sections`, for a checkpoint's tensor. One that the table does not have keeps its name."""
        layer, _, kind = tensor.rpartition(".")
        if kind in ("weight", "bias", "scale") and (sections := self.sections(layer)):
            suffix = "bias" if kind == "bias" else "weight"
            return tuple(section._replace(name=f"{section.name}.{suffix}") for section in sections)
        return self.sections(tensor) or (Section(tensor),)

    def is_leftover(self, tensor: str) -> bool:
        return self.leftovers is not None and re.search(self.leftovers, tensor) is not None

    def is_of_a_sibling(self, layer: str) -> bool:
        return self.siblings is not None and re.search(self.siblings, flat(layer)) is not None


class OwnNames:
    """Finds a name among a model's own, with dots or underscores, and whichever wrapper class it was saved from."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._by_spelling = {_WRAPPERS.sub("", flat(name)): name for name in names}
        self._by_spelling |= {flat(name): name for name in names}

    def find(self, name: str) -> str | None:
        return self._by_spelling.get(flat(name)) or self._by_spelling.get(_WRAPPERS.sub("", flat(name)))
