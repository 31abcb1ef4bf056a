"""What an attention backend provides."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from calotype.attention.plan import AttentionMetadata


class Writes(NamedTuple):
    """The packed `tokens` to store. `slot_mapping` has the slot of every packed token. Both are int64."""

    tokens: Tensor
    slot_mapping: Tensor

    @property
    def slots(self) -> Tensor:
        """Those of `tokens`."""
        return self.slot_mapping[self.tokens]


class AttentionImpl(Protocol):
    """One layer's kernels. Inputs are [tokens, heads, head_size]; `cache` is [pages, page, 2, heads, head_size]."""

    def store(self, key: Tensor, value: Tensor, cache: Tensor, writes: Writes) -> None: ...

    def prepare(self, query: Tensor, key: Tensor | None, cache: Tensor, metadata: AttentionMetadata) -> Any:
        """The `kernel_inputs` of `metadata`. No values are read, and `attend` needs no rows or segments after this."""

    def attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor: ...


class AttentionBackend(Protocol):
    name: str

    def create_impl(self, softmax_scale: float) -> AttentionImpl: ...
