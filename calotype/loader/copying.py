"""Copying weights out of mapped files, which several threads read ahead of the copy."""

import mmap
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

_THREADS = 4
_PIECE_BYTES = 2**24  # smaller ones measured slower


def copy_in_pieces(target: Tensor, source: Tensor) -> Tensor:
    """As `target.copy_(source)`, for equal shapes. This thread copies each piece while others read the next ones.

    A plain copy would wait for the disk every few pages. The readers fill only the page cache, and never use a GPU.
    """
    if not source.is_cpu or source.nbytes <= _PIECE_BYTES:
        return target.copy_(source)
    rows = max(1, _PIECE_BYTES // source[0].nbytes)
    with ThreadPoolExecutor(_THREADS, "read") as readers:
        pieces = readers.map(_read_pages, source.split(rows))
        for place, piece in zip(target.split(rows), pieces, strict=True):
            place.copy_(piece)
    return target


def _read_pages(piece: Tensor) -> Tensor:
    """Reading one value of each page brings in the page."""
    piece.reshape(len(piece), -1)[:, :: mmap.PAGESIZE // piece.itemsize].clone()
    return piece
