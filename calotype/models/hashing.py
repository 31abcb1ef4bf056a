"""Cache keys for pages. Two pages share a key only if everything that shaped their K/V is equal."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    """Tokens that all depend on one another, such as a picture. `key` names their whole content."""

    key: bytes
    length: int


def digest(*parts: object) -> bytes:
    """A key for plain values, which must have an exact `repr`."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=20).digest()


def page_hashes(parts: Sequence[Sequence[int] | Block], page_size: int, salt: object) -> tuple[bytes, ...]:
    """A hash chain over causal token ids and blocks. `salt` holds the rest: adapters, expert, role."""
    hashes = []
    chain, filled = digest(salt), 0
    for part in parts:
        done, length = 0, part.length if isinstance(part, Block) else len(part)
        while done < length:
            count = min(page_size - filled, length - done)
            content = (part.key, done, count) if isinstance(part, Block) else list(part[done : done + count])
            chain = digest(chain, content)
            done, filled = done + count, (filled + count) % page_size
            if not filled:
                hashes.append(chain)
    return (*hashes, chain) if filled else tuple(hashes)
