"""Videos, and pictures that wait to be fetched by URL, within a bound on their size and on their age."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from calotype.errors import InvalidRequestError, describe
from calotype.logs import Throttle, get_logger
from calotype.serve.options import MIB, HttpOptions
from calotype.serve.shelves import Entry, FolderShelf, MemoryShelf, Shelf

logger = get_logger(__name__)
logger.addFilter(Throttle())

T = TypeVar("T")
Files = Mapping[str, bytes]

PICTURE = "picture_"
VIDEO = "video_"
LEASE_SECONDS = 60
_LEASE = "lease"  # an empty file, in an entry that is still being made
_SWEEP_SECONDS = 30
_LAST_FETCH_SECONDS = 5
_POLL_SECONDS = 0.05


class TooLargeError(Exception):
    """The files would not fit even in an empty store."""


class Stored(NamedTuple):
    """`is_leased` says that a server is still making the entry, and then it does not expire."""

    content: bytes
    is_leased: bool
    expires_at: float


class Store:
    """An entry goes when its life ends, or sooner, oldest first, if newer ones need the room.

    A missing entry is a `FileNotFoundError`. The work is done on one thread, so a slow disk holds up nothing else.
    """

    def __init__(self, options: HttpOptions) -> None:
        self._max_bytes = int(options.max_stored_mb * MIB)
        self._lives = {PICTURE: options.url_seconds, VIDEO: options.keep_video_seconds}
        self._shelf = _open_shelf(options.store_dir)
        self._thread = ThreadPoolExecutor(1, "store")
        self._finished: dict[str, Entry] = {}  # they never change, so a count need not look at them again
        self._tidying: asyncio.Task[int | None] | None = None
        self._unfetched: dict[str, float] = {}  # when this server finished each

    async def add(self, entries: Mapping[str, Files]) -> None:
        """Finished entries, which never push each other out."""

        def add() -> None:
            self._make_room(sum(map(_size, entries.values())))
            for key, files in entries.items():
                self._shelf.create(key)
                self._write(key, {_LEASE: b"", **files})
                self._shelf.discard(key, _LEASE)

        await self._run(add)
        self._unfetched |= dict.fromkeys(entries, time.monotonic())

    async def begin(self, key: str, files: Files) -> None:
        """An entry that is still being made. It must be renewed within `LEASE_SECONDS`, until it is finished."""

        def begin() -> None:
            self._shelf.create(key)
            self._write(key, {_LEASE: b"", **files})

        await self._run(begin)

    async def renew(self, key: str, files: Files) -> None:
        def renew() -> None:
            self._require_lease(key)
            self._write(key, {_LEASE: b"", **files})

        await self._run(renew)

    async def finish(self, key: str, files: Files) -> None:
        def finish() -> None:
            before = self._require_lease(key)
            self._make_room(_size(files))
            try:
                self._write(key, files)
            except OSError:  # give a full disk its room back
                for name in files.keys() - before.sizes.keys():
                    self._shelf.discard(key, name)
                raise
            self._shelf.discard(key, _LEASE)

        await self._run(finish)
        self._unfetched[key] = time.monotonic()

    async def read(self, key: str, name: str) -> Stored:
        def read() -> Stored:
            entry = self._describe(key)  # first, so that the content is no older than the lease
            if self._has_expired(entry):
                raise FileNotFoundError(key)
            return Stored(self._shelf.read(key, name), _is_leased(entry), self._expiry(entry))

        return await self._run(read)

    def mark_fetched(self, key: str) -> None:
        self._unfetched.pop(key, None)

    async def delete(self, key: str) -> None:
        await self._run(lambda: self._shelf.remove(key))
        self.mark_fetched(key)

    async def keys(self, kind: str) -> list[str]:
        return sorted(key for key in await self._run(self._shelf.keys) if key.startswith(kind))

    async def tidy(self) -> int | None:
        """Remove what has expired. Returns the bytes of the finished entries that are left, if it can count them."""
        if self._tidying is None or self._tidying.done():  # callers share one count, so a crowd delays no lease
            self._tidying = asyncio.create_task(self._tidy())
        return await asyncio.shield(self._tidying)

    async def _tidy(self) -> int | None:
        try:
            return await self._run(lambda: self._make_room(0))
        except OSError as error:
            logger.warning("cannot tidy the store: %s", describe(error))
            return None

    async def sweep(self) -> None:
        while True:
            await self.tidy()
            self._unfetched = self._recently_unfetched()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def until_fetched(self) -> None:
        """Before the server stops: callers get a few seconds for what has just been finished."""
        while self._recently_unfetched():
            await asyncio.sleep(_POLL_SECONDS)

    def _recently_unfetched(self) -> dict[str, float]:
        since = time.monotonic() - _LAST_FETCH_SECONDS
        return {key: finished for key, finished in self._unfetched.items() if finished > since}

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _describe(self, key: str) -> Entry:
        entry = self._shelf.describe(key)
        self._finished.pop(key, None)
        if not _is_leased(entry):
            self._finished[key] = entry
        return entry

    def _require_lease(self, key: str) -> Entry:
        """Once a lease has run out, callers may have been told that the entry will never be finished."""
        entry = self._describe(key)
        if not _is_leased(entry):
            logger.warning("giving up %s, whose lease has run out", key)
            raise FileNotFoundError(key)
        return entry

    def _write(self, key: str, files: Files) -> None:
        for name, content in files.items():
            self._shelf.write(key, name, content)

    def _make_room(self, num_bytes: int) -> int:
        """Returns the bytes that are then taken. It counts anew, because other servers may share the shelf."""
        if num_bytes > self._max_bytes:
            raise TooLargeError(f"{num_bytes} bytes, and this server stores {self._max_bytes}")
        keys = set(self._shelf.keys())
        self._finished = {key: entry for key, entry in self._finished.items() if key in keys}
        for key in keys - self._finished.keys():
            with contextlib.suppress(FileNotFoundError):
                self._describe(key)
        finished = sorted(self._finished.values(), key=lambda entry: (not self._has_expired(entry), entry.modified))
        total = num_bytes + sum(sum(entry.sizes.values()) for entry in finished)
        for entry in finished:
            if total <= self._max_bytes and not self._has_expired(entry):
                break
            with contextlib.suppress(FileNotFoundError):
                self._shelf.remove(entry.key)
            total -= sum(entry.sizes.values())
        return total

    def _expiry(self, entry: Entry) -> float:
        return entry.modified + self._lives[PICTURE if entry.key.startswith(PICTURE) else VIDEO]

    def _has_expired(self, entry: Entry) -> bool:
        return not _is_leased(entry) and self._expiry(entry) <= time.time()


def _is_leased(entry: Entry) -> bool:
    """An entry without files has only just been created."""
    is_unfinished = _LEASE in entry.sizes or not entry.sizes
    return is_unfinished and time.time() < entry.modified + LEASE_SECONDS


def _size(files: Files) -> int:
    return sum(map(len, files.values()))


def _open_shelf(folder: str | None) -> Shelf:
    if folder is None:
        return MemoryShelf()
    try:
        return FolderShelf(Path(folder).expanduser().absolute())
    except OSError as error:
        raise InvalidRequestError(f"cannot keep files in {folder} (--store-dir): {error.strerror}") from error
