"""The weights that offload can move: the matrices of blocks, and the encoders' token tables.

Norms, biases and scales are small. They stay on the GPU, where a LoRA may change them in place.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from calotype.layers.linear import Linear
from calotype.memory.plan import Footprint


@dataclass(frozen=True)
class Matrix:
    """The tensor that each of `modules` holds under `name`. Only a table has more than one."""

    modules: tuple[nn.Module, ...]
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.modules[0], self.name)

    def bind(self, tensor: Tensor | None) -> None:
        """As a buffer, because a stock model takes its first parameter's device for its own."""
        for module in self.modules:
            module._parameters.pop(self.name, None)
            module._buffers[self.name] = tensor


@dataclass(frozen=True)
class Block:
    module: nn.Module
    matrices: tuple[Matrix, ...]

    @property
    def nbytes(self) -> int:
        return sum(matrix.tensor.nbytes for matrix in self.matrices)


Stack = list[Block]


@dataclass(frozen=True)
class Movable:
    tables: list[Matrix]
    encoders: list[Stack]
    experts: list[Stack]

    @classmethod
    def of(cls, encoders: Iterable[nn.Module], experts: Iterable[nn.ModuleList]) -> "Movable":
        """`experts` are the transformers' blocks, of which only our own linear layers can do without their weights."""
        encoders = list(encoders)
        return cls(
            [table for encoder in encoders for table in _token_tables(encoder)],
            [_stack(blocks, stock=True) for encoder in encoders for blocks in lists_of_blocks(encoder)],
            [_stack(blocks, stock=False) for blocks in experts],
        )

    def footprint(self, family: nn.Module) -> Footprint:
        tables = sum(table.tensor.nbytes for table in self.tables)
        encoders = [[block.nbytes for block in stack] for stack in self.encoders]
        experts = [[block.nbytes for block in stack] for stack in self.experts]
        fixed = bytes_of(family) - tables - sum(map(sum, encoders + experts))
        return Footprint(fixed, tables, encoders, experts)


def bytes_of(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def lists_of_blocks(model: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost ones."""
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from lists_of_blocks(child)


def _stack(blocks: nn.ModuleList, *, stock: bool) -> Stack:
    def matrices(block: nn.Module) -> Iterator[Matrix]:
        for module in block.modules():
            if isinstance(module, Linear):
                yield Matrix((module,), module.matrix_name)
            elif stock and type(module) is nn.Linear and module.weight.numel():
                yield Matrix((module,), "weight")

    return [Block(block, tuple(matrices(block))) for block in blocks]


def _token_tables(encoder: nn.Module) -> list[Matrix]:
    """Not one that a head multiplies by, or that a subclass does more with than look rows up."""
    if not hasattr(encoder, "get_input_embeddings"):
        return []
    table = encoder.get_input_embeddings().weight  # type: ignore[operator]
    holders = tuple(module for module in encoder.modules() if module._parameters.get("weight") is table)
    is_plain = all(type(module) is nn.Embedding for module in holders)
    return [Matrix(holders, "weight")] if is_plain and table.numel() else []
