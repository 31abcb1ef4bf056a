"""New weights for one component, as plain data: what a client sends, and the engine keeps for restarted workers."""

from msgspec import Struct

from calotype.handle import TensorHandle, count_bytes


class SentTensor(Struct, frozen=True, array_like=True):
    """It lies in the caller's own memory `on_gpu`, or else at `offset` in the update's `memory`."""

    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    on_gpu: TensorHandle | None = None

    @property
    def span(self) -> slice:
        """Its bytes in the update's memory."""
        return slice(self.offset, self.offset + count_bytes(self.dtype, self.shape))


class WeightUpdate(Struct, frozen=True):
    """A client gives `tensors` by name, or the `path` of a file or folder.

    The engine adds the `files` there, each with its fingerprint, or the bytes of `memory` that the client then fills.
    """

    component: str
    tensors: dict[str, SentTensor] = {}
    path: str | None = None
    files: dict[str, str] = {}
    memory: TensorHandle | None = None

    @property
    def host_bytes(self) -> int:
        return max((sent.span.stop for sent in self.tensors.values() if sent.on_gpu is None), default=0)
