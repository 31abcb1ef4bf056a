"""Cache keys for pages. Two pages share a key only if everything that shaped their K/V is equal."""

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
    """A hash chain over causal token ids and blocks. `salt` holds the rest, such as the LoRAs and the cache role."""
    tokens: list[object] = []
    for part in parts:
        if not isinstance(part, Block):
            tokens += part
        elif part.length:
            tokens += [part.key] + [None] * (part.length - 1)  # the chain carries the key on to the later pages
    hashes = []
    chain = digest(salt)
    for start in range(0, len(tokens), page_size):
        chain = digest(chain, tokens[start : start + page_size])
        hashes.append(chain)
    return tuple(hashes)
