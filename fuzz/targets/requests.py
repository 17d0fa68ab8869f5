"""Well-formed but hostile requests from two clients, given to the block socket's real handlers."""

import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args
from unittest.mock import Mock, patch

import trio
from msgspec.structs import replace

from fuzz.parts import FIRST_PUT_NS, SCOPE, Choices, digest, parse, payload, piece, run
from fuzz.values import build
from kvcached.abc import IndexSettings, Transport
from kvcached.backends.memory_index import MemoryIndex
from kvcached.block import PAGE_BYTES, checksum
from kvcached.config import Config
from kvcached.core.store import Limits, Store
from kvcached.errors import KvcachedError
from kvcached.policies.lru import LruPolicy
from kvcached.services.api.commands.service import Commands
from kvcached.services.api.local.ingest import Ingest
from kvcached.services.api.local.session import Session
from kvcached.services.api.local.share import Share
from kvcached.services.api.local.window import Window
from kvcached.services.api.status import Status
from kvcached.services.cache import Cache
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.disk.retention_log import RetentionLog
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.service import PeerService
from kvcached.testing import FaultyDisk
from kvcached.wire import local

_RAM_BYTES = 16 * PAGE_BYTES
_BUILT, _PACKED, _FINISH_PUT, _WAIT, _ABOUT_TICKET = _STEPS = range(5)
_MAX_STEPS = 64
_KINDS = get_args(local.REQUESTS.type)
_TICKET_FIELDS: list[tuple[type[local.Message], str]] = [
    (local.Commit, "ticket"),
    (local.Release, "ticket"),
    (local.Reserve, "follows"),
]
# A node with no peers never calls it, except for the stats.
_TRANSPORT = Mock(Transport, engine="none", counters=dict)


def seeds() -> Iterator[bytes]:
    def send(request: local.Message) -> bytes:
        return bytes([_PACKED, 0]) + piece(local.pack(request)[4:])

    def reserve(first: int) -> bytes:
        digests = [digest(first + number) for number in range(4)]
        parent = digest(first - 1) if first > 1 else None
        return send(local.Reserve(SCOPE.pack(), digests, [2 * PAGE_BYTES] * 4, 0, 2, parent))

    def put(first: int) -> bytes:
        return reserve(first) + bytes([_FINISH_PUT, 0])

    chain = [digest(number) for number in range(1, 13)]
    read = send(local.Pin(chain, 1, False, True, True, 1.0))
    uses = send(local.Uses([(local.GET, [1, 2], 1, 0, 0.001)]))
    yield put(1) + send(local.Flush(1)) + put(5) + bytes([_WAIT, 0]) + put(9) + read + uses
    yield put(1) + send(local.Retain(1, chain, 0, 5)) + send(local.EndRetention(1, chain, 0))
    for number in range(len(_TICKET_FIELDS)):
        yield reserve(1) + bytes([_ABOUT_TICKET, 0, number, 4])
    for number in range(len(_KINDS)):
        yield put(1) + reserve(5) + bytes([_BUILT, 0, number, 4, 2, 0, 1, 2, 0, 1, 1, 1, 1])


def check(data: bytes) -> None:
    run(partial(_serve, Choices(data)))


class _UnwrittenLog(RetentionLog):
    """A thread would not keep to the clock."""

    async def _write(
        self, write: Callable[[Path, bytes], None], content: bytes, records: int
    ) -> None:
        self._records = records


class _Client:
    """Fills what it reserves with the digest's first byte, and checks all that it is given."""

    def __init__(self, number: int, store: Store, cache: Cache, ingest: Ingest) -> None:
        self.session = Session(number, cache, Window(-1), Share(_RAM_BYTES))
        self._ingest = ingest
        self._memory = store.arena.memory
        self._places: dict[int, list[tuple[int, bytes]]] = {}
        self.last_put = local.Commit(0, [])

    async def send(self, request: Any) -> None:
        if not (handler := self._ingest.handlers.get(type(request))):
            return
        if isinstance(request, local.Commit | local.Release):
            self._places.pop(request.ticket, None)
        try:
            reply = await handler(self.session, request)
        except KvcachedError as error:
            assert str(error), "an error that names no cause"
            return
        if reply is None:
            return
        parser = local.Parser(local.REPLIES)
        parser.feed(local.pack(reply))
        assert type(parser.next()) is type(reply), "a client could not read the reply"
        if isinstance(reply, local.Reserved):
            self._fill(request, reply)
        elif isinstance(reply, local.Pinned):
            self._places[reply.ticket] = [
                (offset, payload(name[0], size))
                for name, (_, offset, size) in zip(request.digests, reply.places, strict=False)
            ]

    def check_places(self) -> None:
        for places in self._places.values():
            for offset, data in places:
                assert self._memory[offset : offset + len(data)] == data, "wrong bytes"

    def _fill(self, request: local.Reserve, reply: local.Reserved) -> None:
        blocks = [
            (offset, payload(name[0], size))
            for name, size, offset in zip(
                request.digests, request.sizes, reply.offsets, strict=False
            )
        ]
        self.last_put = local.Commit(reply.ticket, [checksum(data) for _, data in blocks])
        self._places[reply.ticket] = [block for block in blocks if block[0] != local.HELD]
        for offset, data in self._places[reply.ticket]:
            self._memory[offset : offset + len(data)] = data


async def _serve(choices: Choices) -> None:
    disk = FaultyDisk()
    limits = Limits(_RAM_BYTES, 3 * _RAM_BYTES, ssd_ttl_seconds=5, gpu_blocks=8)
    store = Store(limits, LruPolicy, ram=memoryview(mmap.mmap(-1, _RAM_BYTES)))
    nowhere = Path("/nonexistent")
    tiers = TierManager(
        store,
        Drives([Drive(0, disk, None, _UnwrittenLog(nowhere))]),
        MemoryIndex(IndexSettings(nowhere)),
        MarksFile([]),
        watermark=0.75,
        evict_interval_seconds=1,
        wall_ns=lambda: FIRST_PUT_NS + int(trio.current_time() * 1e9),
        retain_bytes=_RAM_BYTES,
        transport=_TRANSPORT,
    )
    cache = Cache(Config(), tiers, PeerService(Config(), tiers))
    # Looking the version up would take a third of the time.
    with patch("kvcached.services.api.status.version", str):
        ingest = Ingest(cache, Window(-1), Status(cache))
    Commands(Config().cluster.name, cache, ingest)
    clients = [_Client(number, store, cache, ingest) for number in (1, 2)]
    async with trio.open_nursery() as nursery:
        await nursery.start(tiers.run)
        tiers.usage.follow()
        await nursery.start(tiers.evictor.run)
        nursery.start_soon(ingest.run)
        for _ in range(_MAX_STEPS):
            if choices:
                await _step(choices, choices.among(_STEPS), choices.among(clients))
                for client in clients:
                    client.check_places()
        for client in clients:
            client.session.shed_gpu_entries(limits.gpu_blocks)
            client.session.release_all()
            assert not (client.session.share.tickets or client.session.share.ticket_blocks)
        await trio.sleep(0.5)
        assert (store.arena.pinned_bytes, store.gpu_blocks) == (0, 0), "a client left something"
        assert store.arena.slots == store.ram_blocks, "a slot leaked"
        nursery.cancel_scope.cancel()


async def _step(choices: Choices, step: int, client: _Client) -> None:
    if step == _BUILT:
        await client.send(build(choices.among(_KINDS), choices))
    elif step == _ABOUT_TICKET:
        kind, field = choices.among(_TICKET_FIELDS)
        await client.send(replace(build(kind, choices), **{field: client.last_put.ticket}))
    elif step == _PACKED:
        parser, body = local.Parser(local.REQUESTS), choices.piece()
        parser.feed(len(body).to_bytes(4, "little") + body)
        await client.send(parse(lambda _: parser.next(), body))
    elif step == _FINISH_PUT:
        await client.send(client.last_put)
    else:
        await trio.sleep(2)
