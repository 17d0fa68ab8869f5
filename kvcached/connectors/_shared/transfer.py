"""Loads and saves a run of a chain's blocks, with no copy between the engine and the arena."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from kvcached import Client, Scope
from kvcached.connectors._shared.cuda import CudaPages, pinned_arenas
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.pages import Pages

# A batch has one timeout, and its blocks cannot be evicted meanwhile.
_BATCH_BYTES = 256 << 20
_BATCH_BLOCKS = 1024


def pages_of(tensors: Sequence[torch.Tensor]) -> Pages:
    on_one_gpu = tensors[0].is_cuda and len({tensor.device for tensor in tensors}) == 1
    return CudaPages(tensors) if on_one_gpu else Pages(tensors)


def connect(link: Link, memory: Pages) -> None:
    """Map the arena and page-lock it now, which is slow, and not during the first request."""
    link.connect()
    link.call(lambda client: memory.prepare(client, memory.fence()), None)


def load(
    link: Link, memory: Pages, digests: Sequence[bytes], pages: Sequence[int], *, fence: object
) -> int:
    """Fill `pages` with the leading blocks of `digests`, and return how many there were."""
    done = 0

    def load_batch(client: Client) -> int:
        memory.prepare(client, fence)
        with client.view(digests[done : done + _batch_blocks(memory)]) as views:
            if any(view.nbytes != memory.block_bytes for view in views):
                return 0
            memory.write(pages[done : done + len(views)], views)
            return len(views)

    while done < len(digests) and (count := link.call(load_batch, 0)):
        done += count
    return done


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
    """Store `pages` under `digests`, and return how many leading blocks the daemon now holds.

    `intact` is asked after each copy: what was copied is stored only if it says so.
    """
    done, step = 0, _batch_blocks(memory)

    def save_batch(client: Client) -> int:
        batch = digests[done : done + step]
        sizes = [memory.block_bytes] * len(batch)
        previous = digests[done - 1] if done else parent
        memory.prepare(client, fence)
        with client.reserve(scope, batch, sizes, layers=layers, parent=previous) as room:
            new = {done + i: b for i, b in enumerate(room.buffers) if b is not None}
            memory.read([pages[position] for position in new], list(new.values()))
            return room.commit() if intact() else 0

    while done < len(digests) and intact():
        count = link.call(save_batch, 0)
        done += count
        if count < step:
            break
    return done


def start_save(*arguments: Any, **options: Any) -> Future[int]:
    """`save`, which returns once the pages are read. The future has its result."""
    saved: Future[int] = Future()
    saved.set_result(save(*arguments, **options))
    return saved


def self_test(memory: Pages, pages: Sequence[int]) -> None:
    """Raise `Unsupported` unless `pages` can be copied. They are left as they were."""


@contextlib.contextmanager
def pause_pinning(link: Link) -> Iterator[None]:
    """No host memory is being registered with CUDA inside this block."""
    yield


def close(link: Link) -> None:
    """Close a link that `load` or `save` has used."""
    pinned_arenas.unpin(link.client)
    link.close()


def _batch_blocks(memory: Pages) -> int:
    return max(1, min(_BATCH_BLOCKS, _BATCH_BYTES // memory.block_bytes))
