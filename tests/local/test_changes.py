"""The log through which an engine follows RAM and the SSD."""

from types import SimpleNamespace

import trio

from kvcached.client import changes
from kvcached.client.runs import session_of
from kvcached.services.api.local import changes as service
from kvcached.wire import local
from kvcached.wire.table import IN_RAM, IN_SSD
from tests.local.blocks import chain


def test_a_follower_hears_of_puts_writes_removals_and_restarts(daemon):
    client, follower = daemon.client(timeout=30), changes.Follower()

    def news():
        return list(follower.catch_up(session_of(client)))

    assert news() == [None]
    scope, digests, blocks = chain("m", 3)
    client.put(scope, digests, blocks)
    client.flush()
    assert news() == [dict.fromkeys(digests, IN_RAM | IN_SSD)]

    client.report_gpu([*digests, bytes(32)])
    assert news() == [{}]
    assert changes.tiers_of(session_of(client), [digests[0], bytes(32)]) == [IN_RAM | IN_SSD, 0]

    daemon.restart()
    assert news() == [None]
    assert changes.tiers_of(session_of(client), digests) == [IN_SSD] * 3
    client.clear()
    assert news() == [dict.fromkeys(digests, 0)]


async def test_the_log_is_bounded_and_stops_when_nobody_reads(autojump_clock, monkeypatch, nursery):
    monkeypatch.setattr(service, "LOG_CHANGES", 4)
    monkeypatch.setattr(service, "_CHANGES_PER_REPLY", 3)
    listeners = []
    catalog = SimpleNamespace(first_layers=[0] * 9, digest=lambda entry: bytes([entry]) * 32)
    log = service.ChangeLog(
        SimpleNamespace(catalog=catalog, subscribe=listeners.append, unsubscribe=listeners.remove)
    )
    nursery.start_soon(log.run)

    async def since(cursor):
        return await log.since(None, local.GetChanges(cursor))

    start = (await since(0)).cursor
    for entry in range(8):
        listeners[0](entry, 0, IN_RAM)
    assert (await since(start + 3)).has_gap
    reply = await since(start + 4)
    assert [digest[0] for digest, _ in local.CHANGE.iter_unpack(reply.records)] == [4, 5, 6]
    assert reply.has_more and not (await since(reply.cursor)).has_more

    await trio.sleep(61)
    assert not listeners
    assert (await since(start + 8)).has_gap and listeners
