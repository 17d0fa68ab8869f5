"""`Router.Watch`: a snapshot of this node's blocks, and then their changes."""

from collections import deque

import trio

from kvcached.block import Tier
from kvcached.proto.router_pb2 import BlockEvent, WatchRequest, WatchResponse
from kvcached.services.api.grpc.rpc import Caller, GRPCError, Send, Status
from kvcached.services.cache import Cache
from kvcached.wire.table import STORED

MAX_WATCHERS = 32
MAX_BACKLOG_EVENTS = 1 << 16
_EVENTS_PER_MESSAGE = 256
_GATHER_SECONDS = 0.005
_TIERS = Tier.GPU, Tier.RAM, Tier.SSD

# Tiers before and after, digest, layer, and then: layers, size, parent, model, scope's root.
# Plain tuples, because one is made on the path of every put, and the collector ignores them.
_Change = tuple[int, int, bytes, int, tuple[int, int, bytes, str, bytes] | None]


class _Watcher:
    def __init__(self) -> None:
        self.backlog: deque[_Change] = deque()
        self.has_backlog = trio.Event()
        self.start_over()

    def start_over(self) -> None:
        self.backlog.clear()
        self.resync = self.in_snapshot = True
        self.next_entry = 1

    def offer(self, entry: int, change: _Change) -> None:
        if self.in_snapshot and entry >= self.next_entry:
            return  # The snapshot will show it as it is by then.
        if len(self.backlog) < MAX_BACKLOG_EVENTS:
            self.backlog.append(change)
        else:
            self.start_over()
        self.has_backlog.set()


class Watchers:
    """The open `Watch` streams. The store has a listener only while there is one."""

    def __init__(self, cache: Cache, node_id: str) -> None:
        self._cache = cache
        self._node_id = node_id
        self._watchers: list[_Watcher] = []

    async def watch(self, request: WatchRequest, caller: Caller, send: Send) -> None:
        if len(self._watchers) == MAX_WATCHERS:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, f"{MAX_WATCHERS} watches are open already")
        if not self._watchers:
            self._cache.subscribe(self._hear)
        self._watchers.append(watcher := _Watcher())
        try:
            while True:
                if not (watcher.backlog or watcher.in_snapshot):
                    watcher.has_backlog = trio.Event()
                    await watcher.has_backlog.wait()
                    await trio.sleep(_GATHER_SECONDS)
                await send(self._next_message(watcher))
        finally:
            self._watchers.remove(watcher)
            if not self._watchers:
                self._cache.unsubscribe(self._hear)

    def _hear(self, entry: int, before: int, after: int) -> None:
        change = self._describe(entry, before, after)
        for watcher in self._watchers:
            watcher.offer(entry, change)

    def _next_message(self, watcher: _Watcher) -> WatchResponse:
        message = WatchResponse(node_id=self._node_id, resync=watcher.resync)
        watcher.resync = False
        backlog, catalog = watcher.backlog, self._cache.catalog
        if watcher.in_snapshot and len(backlog) < _EVENTS_PER_MESSAGE:
            end = min(watcher.next_entry + _EVENTS_PER_MESSAGE, catalog.end)
            for entry in range(watcher.next_entry, end):
                if tiers := catalog.tiers[entry]:
                    backlog.append(self._describe(entry, 0, tiers))
            watcher.next_entry = end
            message.snapshot_done = end == catalog.end
            watcher.in_snapshot = not message.snapshot_done
            count = len(backlog)
        else:
            count = min(len(backlog), _EVENTS_PER_MESSAGE)
        for _ in range(count):
            _fill(message.events.add(), backlog.popleft())
        return message

    def _describe(self, entry: int, before: int, after: int) -> _Change:
        catalog, block = self._cache.catalog, None
        if after & STORED:
            scope, parent = catalog.scope(entry), catalog.parents[entry]
            shape = catalog.layer_counts[entry], catalog.sizes[entry]
            block = (*shape, catalog.digest(parent) if parent else b"", scope.model, scope.root)
        return before, after, catalog.digest(entry), catalog.first_layers[entry], block


def _fill(event: BlockEvent, change: _Change) -> None:
    before, after, event.digest, event.layer, block = change
    if before and after:
        event.type = BlockEvent.TYPE_MOVED
    else:
        event.type = BlockEvent.TYPE_STORED if after else BlockEvent.TYPE_REMOVED
    event.tiers.extend(tier.value for tier in _TIERS if after & 1 << tier)  # type: ignore[misc]
    if block:
        event.layers, event.size_bytes, event.parent, event.model, event.scope_root = block
