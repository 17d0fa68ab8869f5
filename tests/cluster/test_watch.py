"""A watcher's view, with the store changing under its snapshots."""

import random
from types import SimpleNamespace

import pytest
import trio

from kvcached import Scope
from kvcached.core.admission import Admission, Put
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.proto.router_pb2 import BlockEvent, WatchRequest
from kvcached.services.api.grpc import watch

SCOPE = Scope(model="m", dtype="d", block_size=1)


@pytest.mark.parametrize("seed", range(4))
async def test_a_slow_watcher_is_told_to_resync_and_ends_up_exact(
    seed, monkeypatch, autojump_clock
):
    monkeypatch.setattr(watch, "MAX_BACKLOG_EVENTS", 40)
    monkeypatch.setattr(watch, "_EVENTS_PER_MESSAGE", 8)
    rng = random.Random(seed)
    store = Store(Limits(ram_bytes=50 * 4096, gpu_blocks=1), LruPolicy)
    admission = Admission(store)
    cache = SimpleNamespace(
        catalog=store.catalog, subscribe=store.listeners.append, unsubscribe=store.listeners.remove
    )
    view, flags = set(), []

    async def send(message):
        if message.resync:
            view.clear()
        flags.extend(["resync"] * message.resync + ["done"] * message.snapshot_done)
        for event in message.events:
            assert (event.digest in view) == (event.type == BlockEvent.TYPE_REMOVED)
            view.symmetric_difference_update([event.digest])
        await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch.Watchers(cache, "a").watch, WatchRequest(), None, send)
        for _ in range(100):
            for _ in range(rng.choice([1, 2, 3, 4, 5, 60])):
                put = Put(SCOPE, [bytes([rng.randrange(100)]) * 32], [4096], 1)
                admission.commit(put, admission.reserve(put, 0), [0], 0)
            await trio.sleep(1)
        await trio.sleep(100)
        nursery.cancel_scope.cancel()
    catalog = store.catalog
    assert view == {catalog.digest(n) for n in range(1, catalog.end) if catalog.tiers[n]}
    assert flags.count("resync") > 1
    assert flags[-1] == "done"
    assert store.listeners == []
