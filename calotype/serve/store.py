"""Pictures that wait in memory to be fetched by URL."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from calotype.serve.errors import ApiError


@dataclass
class _Entry:
    content: bytes
    expiry: asyncio.TimerHandle
    made_at: float
    fetched: bool = False


class Store:
    """A picture goes when its life ends, or sooner, oldest first, if newer ones need the room."""

    def __init__(self, max_bytes: int, seconds: float) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._seconds = seconds
        self._entries: dict[str, _Entry] = {}

    def put(self, contents: Sequence[bytes], suffix: str) -> list[str]:
        """Keep the pictures of one response, which never push each other out. Returns their unguessable names."""
        size = sum(map(len, contents))
        if size > self._max_bytes:
            message = f"the pictures take {size} bytes and this server stores {self._max_bytes}; ask for b64_json"
            raise ApiError(400, message, param="response_format")
        while self.num_bytes + size > self._max_bytes:
            self._drop(next(iter(self._entries)))
        names = [f"{secrets.token_urlsafe(24)}.{suffix}" for _ in contents]
        for name, content in zip(names, contents, strict=True):
            expiry = asyncio.get_running_loop().call_later(self._seconds, self._drop, name)
            self._entries[name] = _Entry(content, expiry, time.monotonic())
        self.num_bytes += size
        return names

    def fetch(self, name: str) -> bytes:
        if (entry := self._entries.get(name)) is None:
            raise ApiError(404, "there is no such picture; it may have expired", code="not_found")
        entry.fetched = True
        return entry.content

    def awaits_fetch(self, *, newer_than: float) -> bool:
        """Whether a picture made in the last `newer_than` seconds has not been fetched yet."""
        since = time.monotonic() - newer_than
        return any(entry.made_at > since and not entry.fetched for entry in self._entries.values())

    def _drop(self, name: str) -> None:
        entry = self._entries.pop(name)
        entry.expiry.cancel()
        self.num_bytes -= len(entry.content)
