"""A pool of page numbers with reference counts and a prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Every page is held, free, or unheld but still findable by its hash until it is evicted."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._free = list(reversed(range(num_pages)))  # a stack, so that few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return self.num_pages - self.num_available

    def leading_hits(self, hashes: Iterable[bytes]) -> list[int]:
        """The published pages of `hashes`, up to the first that is missing."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of:
                break
            pages.append(self._page_of[page_hash])
        return pages

    def count_unheld(self, pages: Iterable[int]) -> int:
        return sum(not self._holders[page] for page in set(pages))

    def take(self) -> int:
        """Hold a page to write into, evicting the least recently used one if none is free."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: the tail of a prefix is useless without its head, so it is evicted earlier.
        for page in reversed(pages):
            assert self._holders[page] > 0, f"page {page} was released twice"
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a held page findable, now that its content is complete."""
        if page_hash not in self._page_of and page not in self._hash_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def reset_prefix_cache(self) -> None:
        self._free.extend(self._evictable)
        self._evictable.clear()
        self._page_of.clear()
        self._hash_of.clear()
