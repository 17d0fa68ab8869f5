"""Loads and saves a run of a chain's blocks, straight between an engine's pages and the arena.

Any thread may call these. Trouble with the daemon shortens the count, and never raises.
"""

import atexit
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from kvcached import Client, Scope
from kvcached.client import runs
from kvcached.client.writing import checked_request
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.numa import numa_node_of
from kvcached.connectors._shared.packing.packer import Packer
from kvcached.connectors._shared.pages import TORCH, Pages
from kvcached.connectors._shared.pinning import Pinner
from kvcached.connectors._shared.saving import Committer, Save
from kvcached.connectors._shared.selftest import self_test

__all__ = [
    "close",
    "connect",
    "load",
    "pages_of",
    "pinned_bytes",
    "save",
    "saved_bytes",
    "self_test",
    "start_save",
]

# Large, since the bus idles between batches. Bounded, so that other loads get a turn.
_LOAD_BATCH_BYTES = 1 << 30
_LOAD_BATCH_BLOCKS = 4096


class _Helpers(NamedTuple):
    pinner: Pinner
    committer: Committer


_helpers: "weakref.WeakKeyDictionary[Link, _Helpers]" = weakref.WeakKeyDictionary()


def pages_of(tensors: Sequence[torch.Tensor], *, pack: bool = False) -> Pages:
    """It neither registers host memory nor launches a kernel. `pack` is the user's setting."""
    return Pages(tensors, pack=pack)


def connect(link: Link, memory: Pages) -> None:
    """Start to map the arena in the background, and for a GPU to pin it, whenever it appears."""
    if not _start_pinning(link, memory):
        threading.Thread(target=link.connect, name="kvcached-connect", daemon=True).start()


def pinned_bytes(link: Link) -> int:
    """How much of the running daemon's arena is pinned so far."""
    pinner = _helpers_of(link).pinner
    return link.call(lambda client: pinner.arena_of(runs.session_of(client)).pinned_bytes, 0)


def saved_bytes(link: Link) -> Counter[str]:
    """The link's new blocks so far: `saved_kv_bytes` in pages, `saved_stored_bytes` as stored."""
    return _helpers_of(link).committer.saved_bytes.copy()


def load(
    link: Link,
    memory: Pages,
    digests: Sequence[bytes],
    pages: Sequence[int],
    *,
    fence: object,
    wanted: Callable[[], bool] = lambda: True,
) -> int:
    """Fill `pages` with the leading blocks of `digests`, and return how many there were.

    The other pages are left as they were, or zeroed if their block was malformed or went during
    its copy. `wanted` is asked before each batch, and ends the load if it says no.
    """
    _start_pinning(link, memory)
    pinner, size = _helpers_of(link).pinner, memory.block_bytes
    step = max(1, min(_LOAD_BATCH_BLOCKS, _LOAD_BATCH_BYTES // size))
    packer = Packer(memory, fence)
    run: list[int] = []
    written = 0

    def read(client: Client) -> None:
        session = runs.session_of(client)

        def copy(start: int, offsets: Sequence[int], sizes: Sequence[int]) -> int:
            nonlocal written
            written = max(written, end := start + len(offsets))
            return packer.write(pages[start:end], pinner.arena_of(session), offsets, sizes)

        runs.read(session, list(digests), packer.loadable_sizes, step, copy, run, wanted)

    if digests:
        link.call(read, None)
    if written > len(run):
        # They may hold another model's bytes, and a NaN passes through attention's mask.
        memory.zero(pages[len(run) : written], fence)
    return len(run)


def start_save(
    link: Link,
    memory: Pages,
    scope: Scope,
    digests: Sequence[bytes],
    pages: Sequence[int],
    *,
    parent: bytes | None,
    layers: int,
    fence: object,
    intact: Callable[[], bool] = lambda: True,
) -> Future[int]:
    """Store `pages` under `digests`, and return as soon as they will no longer be read.

    The future has how many leading blocks the daemon holds, once they are checksummed and
    committed. Commits keep the order of the calls. `intact` is asked after each copy: what was
    copied is stored only if it says so.
    """
    _start_pinning(link, memory)
    pinner, committer = _helpers_of(link)
    sizes = [memory.block_bytes] * len(digests)
    whole = link.call(
        lambda _: checked_request(scope, list(digests), sizes, 0, layers, parent), None
    )
    if whole is None:
        refused: Future[int] = Future()
        refused.set_result(0)
        return refused
    whole.node = numa_node_of(memory.gpu) if memory.gpu else None
    return Save(
        link, committer, whole, pages, Packer(memory, fence), pinner.arena_of, intact
    ).start()


def save(
    link: Link,
    memory: Pages,
    scope: Scope,
    digests: Sequence[bytes],
    pages: Sequence[int],
    *,
    parent: bytes | None,
    layers: int,
    fence: object,
    intact: Callable[[], bool] = lambda: True,
) -> int:
    """`start_save`, and its result."""
    held = start_save(
        link,
        memory,
        scope,
        digests,
        pages,
        parent=parent,
        layers=layers,
        fence=fence,
        intact=intact,
    )
    return held.result()


def close(link: Link) -> None:
    """Finish the link's commits, unpin its arena and close it."""
    pinner, committer = _helpers_of(link)
    committer.close()
    pinner.close()
    link.close()


def _start_pinning(link: Link, memory: Pages) -> bool:
    """Returns whether these pages gain from it."""
    if not memory.gpu or memory.way == TORCH:
        return False
    _helpers_of(link).pinner.start(memory.gpu)
    return True


def _helpers_of(link: Link) -> _Helpers:
    return _helpers.get(link) or _helpers.setdefault(link, _Helpers(Pinner(link), Committer()))


@atexit.register
def _stop_pinning() -> None:
    """A thread must not be inside the driver while the process unloads it."""
    for helpers in list(_helpers.values()):
        helpers.pinner.close()


# A child has none of the threads.
os.register_at_fork(after_in_child=_helpers.clear)
