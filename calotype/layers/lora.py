"""Putting LoRAs beside a model's layers, whose own weights stay as they are."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from calotype.layers.changes import Change, LowRank
from calotype.layers.linear import Correction, Linear, SideBySide, linear
from calotype.layers.places import Place
from calotype.layers.shards import ShardGroup

Changes = Sequence[tuple[Place, Change]]
"""One file, as this rank holds it. A change to a layer's bias has nothing else in it."""

_mix_numbers = itertools.count(1)


@dataclass(frozen=True)
class Update:
    """A change at its strength. For a DoRA, `squares` sums the changed weight's rows or columns as far as this rank
    holds them, and the ranks of `sum_over` hold the rest.
    """

    place: Place
    change: Change
    strength: float
    squares: Tensor | None = None
    sum_over: ShardGroup | None = None

    def add_to(self, y: Tensor, x: Tensor | SideBySide) -> None:
        """Correct the result `y` that a linear layer has made of `x`."""
        if isinstance(x, SideBySide):
            x = torch.cat(x, dim=1)
        adapted = y[..., self.place.outputs]
        magnitude = self.change.magnitude
        if self.change.bias is not None:
            adapted.add_(self.change.bias, alpha=self.strength)
        elif magnitude is None:
            for term in self.change.terms:
                adapted.add_(term.multiply(x), alpha=self.strength * term.scale)
        elif magnitude.of_rows:
            inner, blend = magnitude.strengths(self.strength)
            base = adapted - self._own_bias()
            adapted.add_(self._gains() * (base + inner * self._multiply(x)) - base, alpha=blend)
        else:
            inner, blend = magnitude.strengths(self.strength)
            scaled = (x * self._gains()).to(x.dtype)
            adapted.add_(
                F.linear(scaled - x, self.place.held.to(x.device)) + inner * self._multiply(scaled), alpha=blend
            )

    def merged(self, matrix: Tensor, base: Tensor) -> Tensor:
        """`matrix`, which earlier updates have made of the place's `base`, after this one. Both are float32."""
        if self.change.replacement is not None:
            matrix = self.change.replacement.float()[:, None] + self.place.offset
        magnitude = self.change.magnitude
        if magnitude is None:
            return matrix + self.strength * self.change.difference()
        inner, blend = magnitude.strengths(self.strength)
        if magnitude.of_rows:
            return matrix.lerp((matrix + inner * self.change.difference()) * self._gains()[:, None], blend)
        return matrix + blend * ((base + inner * self.change.difference()) * self._gains() - base)

    def _multiply(self, x: Tensor) -> Tensor | float:
        return sum(term.scale * term.multiply(x) for term in self.change.terms)

    def _gains(self) -> Tensor:
        assert self.change.magnitude is not None and self.squares is not None
        squares = self.squares if self.sum_over is None else self.sum_over.all_reduce(self.squares.clone())
        return self.change.magnitude.gains(squares)

    def _own_bias(self) -> Tensor | float:
        layer: Any = self.place.layer
        return 0.0 if layer.bias is None else layer.bias[self.place.outputs]


@dataclass(frozen=True)
class StackedLowRank:
    """All the low-rank terms of one layer as two products: `y += scale * x @ down.T @ up.T`."""

    layer: Linear
    down: Tensor
    up: Tensor
    scale: float = 1.0
    own_bytes: int = 0

    @classmethod
    def of(cls, layer: Linear, updates: Sequence[Update]) -> "StackedLowRank":
        terms: list[Any] = [(update, term) for update in updates for term in update.change.terms]
        update, term = terms[0]
        if len(terms) == 1 and len(term.up) == layer.out_features:
            return cls(layer, term.down, term.up, update.strength * term.scale)
        down = torch.cat([term.down for _, term in terms])
        up = down.new_zeros(layer.out_features, len(down))
        by_term = up.split([len(term.down) for _, term in terms], dim=1)
        for (update, term), own in zip(terms, by_term, strict=True):
            own[update.place.outputs].add_(term.up, alpha=update.strength * term.scale)
        return cls(layer, down, up, own_bytes=down.nbytes + up.nbytes)

    def add_to(self, y: Tensor, x: Tensor | SideBySide) -> None:
        y.view(-1, len(self.up)).addmm_(linear(x, self.down).flatten(0, -2), self.up.T, alpha=self.scale)


def _stack_low_ranks(updates: Sequence[Update]) -> tuple[list[StackedLowRank], list[Update]]:
    """The stacks, and the updates that fit in none. In a layer with a DoRA the order matters, so it gets no stack."""
    with_dora = {update.place.layer for update in updates if update.change.magnitude}
    by_layer: dict[Linear, list[Update]] = {}
    others = []
    for update in updates:
        layer = update.place.layer
        terms = update.change.terms
        is_low_rank = terms and all(isinstance(term, LowRank) for term in terms)
        if is_low_rank and isinstance(layer, Linear) and layer not in with_dora:
            by_layer.setdefault(layer, []).append(update)
        else:
            others.append(update)
    return [StackedLowRank.of(layer, own) for layer, own in by_layer.items()], others


def updates_of(changes: Changes, strength: float, group: ShardGroup) -> list[Update]:
    """A DoRA's lengths are measured without any other LoRA."""
    updates = []
    column_squares: dict[str, Tensor] = {}
    for place, change in changes:
        squares = sum_over = None
        if magnitude := change.magnitude:
            inner, _ = magnitude.strengths(strength)
            squares = (place.matrix() + inner * change.difference()).square().sum(1 if magnitude.of_rows else 0)
            if not magnitude.of_rows:  # one tensor, which each of the fused layers adds to
                squares = column_squares.setdefault(magnitude.layer, torch.zeros_like(squares)).add_(squares)
            is_whole = place.has_all_columns if magnitude.of_rows else place.has_all_rows
            sum_over = None if is_whole or group.size == 1 else group
        updates.append(Update(place, change, strength, squares, sum_over))
    return updates


def by_place(updates: Iterable[Update]) -> dict[Place, list[Update]]:
    """In their order, except that biases come last, where no DoRA scales them."""
    grouped: dict[Place, list[Update]] = {}
    for update in sorted(updates, key=lambda update: update.change.bias is not None):
        grouped.setdefault(update.place, []).append(update)
    return grouped


class Mix:
    """Updates that are ready to apply. Each time, the layers compute with the same tensors, as a CUDA graph needs."""

    def __init__(self, updates: Sequence[Update]) -> None:
        self._stacks, others = _stack_low_ranks(updates)
        self._by_place = by_place(others)
        self._hooks: dict[Place, Callable[..., None]] = {}
        self.number = next(_mix_numbers)
        for place, own in self._by_place.items():
            if isinstance(place.layer, nn.Linear):
                self._hooks[place] = functools.partial(_after_linear, own)
            elif place.layer is not None and not isinstance(place.layer, Linear):
                self._hooks[place] = _ConvolutionHook(own)

    @property
    def nbytes(self) -> int:
        """Beyond the files' own."""
        return sum(stack.own_bytes for stack in self._stacks)

    def apply(self) -> contextlib.ExitStack:
        """Make the models compute with the updates until the result is closed. If this fails, nothing has changed.

        Ranks may differ in what they have applied between forwards, so nothing here may wait for another rank.
        """
        with contextlib.ExitStack() as undo:

            def add_corrections(layer: Linear, *corrections: Correction) -> None:
                undo.callback(layer.adapt, layer.corrections)
                layer.adapt((*layer.corrections, *corrections))

            for stack in self._stacks:
                add_corrections(stack.layer, stack)
            for place, own in self._by_place.items():
                if isinstance(place.layer, Linear):
                    add_corrections(place.layer, *own)
                elif place.layer is not None:
                    undo.enter_context(place.layer.register_forward_hook(self._hooks[place]))
                else:  # a norm or a table, which is small enough to keep a copy of
                    undo.callback(place.write, place.held.clone())
                    place.write(merged(place.matrix(), own))
            return undo.pop_all()


def merged(base: Tensor, updates: Sequence[Update]) -> Tensor:
    matrix = base
    for update in updates:
        matrix = update.merged(matrix, base)
    return matrix


def _after_linear(updates: Sequence[Update], layer: nn.Module, inputs: tuple[Tensor], y: Tensor) -> None:
    for update in updates:
        update.add_to(y, inputs[0])


class _ConvolutionHook:
    """Adds a further convolution for each update: a narrow one and a pointwise one if it can, else a whole one."""

    def __init__(self, updates: Sequence[Update]) -> None:
        self._kernels: list[tuple[Tensor, Tensor | None]] = []
        self._biases = [update.strength * update.change.bias for update in updates if update.change.bias is not None]
        for update in updates:
            match update.change:
                case Change(terms=(LowRank(down, up, scale),), magnitude=None):
                    self._kernels.append((down, update.strength * scale * up))
                case Change(bias=None):
                    matrix = update.place.matrix()
                    self._kernels.append(((merged(matrix, [update]) - matrix).to(update.place.dtype), None))

    def __call__(self, layer: Any, inputs: tuple[Tensor], y: Tensor) -> None:
        channels_last = y.movedim(1, -1)
        for kernel, up in self._kernels:
            extra = layer._conv_forward(inputs[0], kernel.view(-1, *layer.weight.shape[1:]), None).movedim(1, -1)
            channels_last.add_(extra if up is None else F.linear(extra, up))
        for bias in self._biases:
            channels_last.add_(bias)
