"""Packing blocks from RAM and the SSD into objects."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
import trio

from kvcached.address import Address, Scope
from kvcached.block import PAGE_BYTES, UNKNOWN_SCOPE, BlockMeta
from kvcached.core.store import Store
from kvcached.services.reader import Reader
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.objects.bucket import BucketError
from kvcached.services.tiers.objects.copying import gather
from kvcached.services.tiers.objects.index import Index, Pack
from kvcached.services.tiers.objects.link import Link
from kvcached.services.tiers.objects.marks import SharedMarks
from kvcached.services.tiers.objects.rules import Rules
from kvcached.services.tiers.objects.survey import Survey
from kvcached.wire import objects
from kvcached.wire.objects import PackName, Table

PACK_BYTES = 64 << 20
MAX_UPLOADS = 4
_MAX_PINNED_BYTES = 8 << 20
_PINNED_PARTS_OF_RAM = 64
_LOAD_SECONDS = 10.0

_Blocks = dict[int, BlockMeta]
"""By token, in order."""


class Uploader:
    """Blocks are pinned only while they are copied, so a slow store holds no RAM of the arena."""

    def __init__(
        self,
        store: Store,
        local: Reader,
        link: Link,
        index: Index,
        marks: SharedMarks,
        rules: Rules,
        survey: Survey,
    ) -> None:
        """`local` reads from RAM and the SSD only."""
        self._store = store
        self._local = local
        self._link = link
        self._index = index
        self._marks = marks
        self._rules = rules
        self._survey = survey
        self.bytes_written = 0
        self._claims: dict[int, trio.Event] = {}
        """The tokens that some call is to store, and when it has ended."""
        self._uploads = trio.Semaphore(MAX_UPLOADS)
        self._sending: dict[str, trio.Event] = {}
        self._open_weight = 0
        self._ended = Pulse()
        self._pinned_bytes = min(
            _MAX_PINNED_BYTES, store.arena.capacity_bytes // _PINNED_PARTS_OF_RAM
        )

    @property
    def is_usable(self) -> bool:
        return not self._link.read_trouble and trio.current_time() >= self._link.writable_at

    async def store(self, tokens: Sequence[int]) -> None:
        """Write those that the index lacks, in order, until the store fails."""
        others = {self._claims[token]: None for token in tokens if token in self._claims}
        wanted, done = self._wanted(tokens), trio.Event()
        self._claims.update(dict.fromkeys(wanted, done))
        try:
            with suppress(BucketError):
                for blocks in self._cut(wanted):
                    await self._upload(blocks)
        finally:
            for token in wanted:
                del self._claims[token]
            done.set()
        for other in others:
            await other.wait()

    async def settle(self) -> None:
        """Wait for the packs that are being sent."""
        for sent in list(self._sending.values()):
            await sent.wait()

    def _wanted(self, tokens: Sequence[int]) -> _Blocks:
        catalog, find, wanted = self._store.catalog, self._rules.finder(self._index), {}
        latest_ns = min(self._rules.plausible_ns, objects.LATEST_NS - 1)
        for token in tokens:
            if token not in self._claims and (block := catalog.resolve(token)):
                meta = catalog.meta(block)
                if 0 <= meta.first_put_ns <= latest_ns and not find(meta.address):
                    wanted[token] = meta
        return {token: meta for token, meta in wanted.items() if self._is_allowed(meta)}

    def _is_allowed(self, meta: BlockMeta) -> bool:
        scope, rules = meta.scope, self._rules
        fits = objects.table_bytes(scope, 1) + meta.size <= rules.slack_bytes
        return fits and scope != UNKNOWN_SCOPE and not rules.refuses(scope, meta.first_put_ns)

    def _cut(self, wanted: _Blocks) -> Iterator[_Blocks]:
        """A pack has one scope, so that a clear deletes whole objects."""
        by_scope: dict[Scope, _Blocks] = {}
        for token, meta in wanted.items():
            by_scope.setdefault(meta.scope, {})[token] = meta
        for scope, alike in by_scope.items():
            blocks: _Blocks = {}
            size = 0
            for token, meta in alike.items():
                table_bytes = objects.table_bytes(scope, len(blocks) + 1)
                room = min(PACK_BYTES, self._rules.slack_bytes - table_bytes)
                if blocks and (size + meta.size > room or len(blocks) == objects.MAX_BLOCKS):
                    yield blocks
                    blocks, size = {}, 0
                blocks[token] = meta
                size += meta.size
            yield blocks

    async def _upload(self, blocks: _Blocks) -> None:
        table_bytes = objects.table_bytes(next(iter(blocks.values())).scope, len(blocks))
        size = table_bytes + sum(meta.size for meta in blocks.values())
        weight = self._rules.weight(size, len(blocks))
        async with self._uploads:
            await self._wait_for_room(weight)
            self._open_weight += weight
            try:
                buffer = memoryview(np.empty(size, np.uint8).data)
                if metas := await self._gather(blocks, buffer[table_bytes:]):
                    await self._send(metas, buffer, table_bytes)
            finally:
                self._open_weight -= weight
                self._survey.written += weight
                self._ended.fire()

    async def _wait_for_room(self, weight: int) -> None:
        survey = self._survey
        while self.is_usable:
            uncounted = survey.written - survey.counted
            if uncounted + self._open_weight + weight <= self._rules.slack_bytes:
                return
            if uncounted:
                await survey.take()
            else:
                await self._ended.wait()
        raise BucketError("it is out of service")

    async def _gather(self, blocks: _Blocks, space: memoryview) -> list[BlockMeta]:
        """Copy the blocks that can still be had into `space`, and return them."""
        wanted, metas = list(blocks.items()), []
        addresses: list[Address] = [meta.address for meta in blocks.values()]
        done = 0
        while done < len(wanted):
            pins = await self._local.pin(
                addresses[done:],
                deadline=trio.current_time() + _LOAD_SECONDS,
                max_bytes=self._pinned_bytes,
            )
            try:
                found = [
                    (pin.slot * PAGE_BYTES, meta)
                    for pin, (token, meta) in zip(pins, wanted[done:], strict=False)
                    if pin and pin.token == token
                ]
                ends = list(accumulate((meta.size for _, meta in found), initial=0))
                targets = [space[ends[at] : ends[at + 1]] for at in range(len(found))]
                offsets = [offset for offset, _ in found]
                await trio.to_thread.run_sync(gather, self._store.arena.memory, offsets, targets)
            finally:
                self._local.unpin(pins)
            metas += [meta for _, meta in found]
            space, done = space[ends[-1] :], done + len(pins)
            if not pins[-1] and self._store.catalog.resolve(wanted[done - 1][0]):
                break  # The SSD has stalled, or pins leave no room to load it.
        return metas

    async def _send(self, metas: list[BlockMeta], buffer: memoryview, payload_at: int) -> None:
        table = Table.of(metas)
        head = objects.pack_table(table)
        size, start = len(head) + sum(meta.size for meta in metas), payload_at - len(head)
        buffer[start:payload_at] = head
        name = str(PackName(secrets.randbits(128), len(metas), len(head), size))
        pack = Pack(name, table, len(head), self._rules.wall_ns())
        if self._rules.condemns(pack):
            return
        self._sending[name] = trio.Event()
        try:
            await self._link.write(name, buffer[start : start + size])
        finally:
            self._sending.pop(name).set()
        self.bytes_written += size
        # A clear on another node may have listed the packs just before this one came.
        await self._marks.refresh()
        if self._rules.condemns(pack):
            await self._link.delete([name])
        else:
            self._index.add(pack, is_latest=True)
