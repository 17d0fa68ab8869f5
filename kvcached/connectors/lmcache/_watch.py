"""Watches the server, since LMCache tells an adapter nothing but keys.

A key does not say which chunk it follows, which request it is for, or whether it is a window's.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from lmcache.v1.distributed.storage_manager import StorageManager
from lmcache.v1.multiprocess.modules.blend import BlendModule
from lmcache.v1.multiprocess.session import Session
from lmcache.v1.multiprocess.token_hasher import TokenHasher

from kvcached.connectors._shared.recent import Recent

MAX_CHUNKS = 262_144
"""A chunk that was not used among the last so many is stored without its parent."""
MAX_REQUESTS = 4096
"""Lookups under way that can be reported to the daemon."""

parents: Recent[bytes, bytes] = Recent(MAX_CHUNKS)
"""The hash of the chunk before each chunk. It is empty for the first one that was seen."""
lookup_starts: Recent[str, int] = Recent(MAX_REQUESTS)
"""For each request, how many leading tokens its lookup leaves out."""
blends = False
"""Whether this server runs CacheBlend, whose engines compute on approximate KV."""


@runtime_checkable
class Listener(Protocol):
    """An adapter that follows its storage manager."""

    def on_clear(self) -> None: ...

    def on_prefetch(self, spec: Any) -> None: ...

    def on_prefetch_submitted(self, spec: Any, handle: Any) -> None: ...

    def on_prefetch_result(self, handle: Any, result: Any) -> None: ...


def start() -> None:
    _route(StorageManager, "clear", _clear)
    _route(StorageManager, "submit_prefetch_task", _submit_prefetch)
    _route(StorageManager, "query_prefetch_status", _query_prefetch)
    _route(Session, "begin_lookup", _begin_lookup)
    _route(Session, "get_hashes", _get_hashes)
    _route(BlendModule, "__init__", _create_blend)


def _learn_chain(hashes: Sequence[bytes]) -> None:
    for first in hashes[:1]:
        parents.put(first, b"", replace=False)
    for parent, child in itertools.pairwise(hashes):
        parents.put(child, parent)


def _clear(clear: Callable[..., None], manager: Any, *a: Any, **k: Any) -> None:
    """An engine clears L1 when its weights change."""
    clear(manager, *a, **k)
    for adapter in _listeners(manager):
        adapter.on_clear()


def _submit_prefetch(submit: Callable[..., Any], manager: Any, spec: Any, *a: Any, **k: Any) -> Any:
    # The other policy fetches any set of chunks, for a peer, a warm-up or a blend.
    adapters = _listeners(manager) if spec.fetching_policy == "prefix" else []
    if adapters:
        _learn_chain([key.chunk_hash for key in spec.key_groups[0].keys])
    for adapter in adapters:
        adapter.on_prefetch(spec)
    handle = submit(manager, spec, *a, **k)
    for adapter in adapters:
        adapter.on_prefetch_submitted(spec, handle)
    return handle


def _query_prefetch(query: Callable[..., Any], manager: Any, handle: Any) -> Any:
    if (result := query(manager, handle)) is not None:
        for adapter in _listeners(manager):
            adapter.on_prefetch_result(handle, result)
    return result


def _begin_lookup(begin: Callable[..., None], session: Any, key: Any, *a: Any, **k: Any) -> None:
    lookup_starts.put(key.request_id, max(0, key.start))
    begin(session, key, *a, **k)


def _get_hashes(get: Callable[..., Any], session: Any, start: int, *a: Any, **k: Any) -> Any:
    """Every store asks this, so it links the chunks of an answer, which no lookup carries."""
    hashes = get(session, start, *a, **k)
    first = start // session.hasher.chunk_size
    chain = session.chunk_hashes[max(0, first - 1) : first + len(hashes)]
    _learn_chain(list(map(TokenHasher.hash_to_bytes, chain)))
    return hashes


def _create_blend(create: Callable[..., None], *a: Any, **k: Any) -> None:
    global blends
    blends = True
    create(*a, **k)


def _listeners(manager: Any) -> list[Listener]:
    return [adapter for _, adapter in manager.l2_adapters() if isinstance(adapter, Listener)]


def _route(owner: type, method: str, handler: Callable[..., Any]) -> None:
    original = getattr(owner, method)
    if hasattr(original, "watched_by_kvcached"):
        return

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        return handler(original, *arguments, **keywords)

    vars(watched)["watched_by_kvcached"] = True
    setattr(owner, method, watched)
