"""A PNG writer that compresses strips of a picture side by side.

Pillow's takes longer over one picture than a distilled model takes to make it. It tries every filter on every row and
searches for repeats, of which a decoder's grain leaves few. This one has one filter, and codes only runs.
"""

import functools
import os
import struct
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {3: 2, 4: 6}  # by the number of channels
_PAETH = 4
_ZLIB_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x03\x00"  # an empty one
_STRIP_BYTES = 2**17
_MOST_THREADS = 8


def encode_png(pixels: np.ndarray, chunks: Iterable[tuple[bytes, bytes]] = ()) -> bytes:
    """`pixels` are uint8 [height, width, 3 or 4]. `chunks` have a type and data, and go before the pixels."""
    height, width, channels = pixels.shape
    rows = max(1, _STRIP_BYTES // (width * channels))
    strips = [slice(top, top + rows) for top in range(0, height, rows)]
    parts = [_SIGNATURE, _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0))]
    parts += [_chunk(kind, data) for kind, data in chunks]
    parts.append(_chunk(b"IDAT", _ZLIB_HEADER))
    checksum = zlib.adler32(b"")
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "png") as threads:
        for filtered, chunk in threads.map(functools.partial(_encode_strip, pixels), strips):
            checksum = zlib.adler32(filtered, checksum)
            parts.append(chunk)
    parts += [_chunk(b"IDAT", _LAST_BLOCK + checksum.to_bytes(4)), _chunk(b"IEND", b"")]
    return b"".join(parts)


def _encode_strip(pixels: np.ndarray, rows: slice) -> tuple[bytes, bytes]:
    """Its filtered rows, and their chunk. The deflate blocks end on a byte, so that the next strip's can follow."""
    filtered = _filter(pixels, rows)
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=9, strategy=zlib.Z_RLE)
    return filtered, _chunk(b"IDAT", compressor.compress(filtered) + compressor.flush(zlib.Z_SYNC_FLUSH))


def _filter(pixels: np.ndarray, rows: slice) -> bytes:
    """Paeth's: each byte less whichever of three neighbours is nearest to left + above - corner."""
    channels = pixels.shape[2]
    strip = pixels[rows].reshape(-1, pixels[0].size)
    padded = np.zeros((1 + len(strip), channels + strip.shape[1]), np.int16)
    padded[1:, channels:] = strip
    if rows.start:
        padded[0, channels:] = pixels[rows.start - 1].ravel()
    corner = padded[:-1, :-channels]
    to_left = padded[1:, :-channels] - corner
    to_above = padded[:-1, channels:] - corner
    left_error = np.abs(to_above)
    above_error = np.abs(to_left)
    corner_error = np.abs(to_left + to_above)
    takes_left = left_error <= np.minimum(above_error, corner_error)
    takes_above = ~takes_left & (above_error <= corner_error)
    filtered = np.full((len(strip), 1 + strip.shape[1]), _PAETH, np.uint8)
    filtered[:, 1:] = strip - (corner + to_left * takes_left + to_above * takes_above)  # modulo 256
    return filtered.tobytes()


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)
