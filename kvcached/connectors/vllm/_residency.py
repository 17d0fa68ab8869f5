"""Tells the daemon which blocks are in vLLM's own cache."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from kvcached import Client
from kvcached.connectors._shared.link import Link

_IDLE_SECONDS = 1.0


class Residency:
    """The scheduler notes changes, and a thread reports them.

    Changes collapse by digest, so what waits is bounded by the size of the engine's cache.
    """

    def __init__(self, link: Link) -> None:
        self.block_bytes = 0
        self._link = link
        self._by_page: dict[int, list[bytes]] = {}
        self._copies: Counter[bytes] = Counter()
        self._added: set[bytes] = set()
        self._dropped: set[bytes] = set()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._report, name="kvcached-gpu", daemon=True)
        self._thread.start()

    def add(self, pages: Sequence[int], chains: Iterable[Sequence[bytes]]) -> None:
        with self._changed:
            for page, *digests in zip(pages, *chains, strict=True):
                if page not in self._by_page:
                    self._by_page[page] = digests
                    self._copies.update(digests)
                    for digest in digests:
                        if self._copies[digest] == 1:
                            _note(digest, self._added, self._dropped)
            self._changed.notify()

    def drop(self, pages: Iterable[int]) -> None:
        if not (known := [page for page in pages if page in self._by_page]):
            return
        with self._changed:
            for page in known:
                for digest in self._by_page.pop(page):
                    self._copies[digest] -= 1
                    if not self._copies[digest]:
                        del self._copies[digest]
                        _note(digest, self._dropped, self._added)
            self._changed.notify()

    def drop_those(self, is_gone: Callable[[int], bool]) -> None:
        self.drop(filter(is_gone, self._by_page))

    def leading(self, digests: Sequence[bytes]) -> int:
        """How many leading `digests` the engine holds."""
        return next((i for i, d in enumerate(digests) if d not in self._copies), len(digests))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _report(self) -> None:
        while True:
            # Even with nothing to say, this makes the client tell a restarted daemon everything.
            self._link.call(self._send, None)
            with self._changed:
                self._changed.wait_for(self._has_news, _IDLE_SECONDS)
                if self._closed:
                    return

    def _has_news(self) -> bool:
        return self._closed or (self._link.up and bool(self._added or self._dropped))

    def _send(self, client: Client) -> None:
        with self._changed:
            added, dropped = list(self._added), list(self._dropped)
            self._added.clear()
            self._dropped.clear()
        # The client remembers these even if the daemon is away, and repeats them when it is back.
        try:
            client.drop_gpu(dropped)
        finally:
            client.report_gpu(added, size=self.block_bytes)


def _note(digest: bytes, changes: set[bytes], opposite: set[bytes]) -> None:
    if digest in opposite:
        opposite.remove(digest)
    else:
        changes.add(digest)
