"""What is written to the object tier without being asked for, and when."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile

import trio

from kvcached.abc import Use
from kvcached.address import Address
from kvcached.core.scopes import needs_ancestors
from kvcached.core.store import Store
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.objects.index import Place
from kvcached.services.tiers.objects.uploader import MAX_UPLOADS, PACK_BYTES
from kvcached.wire.local import BENCH_MODEL
from kvcached.wire.objects import MAX_BLOCKS
from kvcached.wire.table import STORED

_MAX_TIPS = 4096
_TIPS_PER_ROUND = 512
_BLOCKS_PER_STEP = 512
# One upload is left free for `save`.
_LANES = MAX_UPLOADS - 1

_Find = Callable[[Address], Place | None]


class Backlog:
    """The last blocks of chains that were put or read. Each chain is written from its head.

    If the store cannot keep up, chains that were read go first, and the oldest are forgotten.
    """

    def __init__(
        self,
        store: Store,
        finder: Callable[[], _Find],
        is_ready: Callable[[], bool],
        write: Callable[[list[int]], Awaitable[None]],
        settle_seconds: float,
    ) -> None:
        self._settle_seconds = settle_seconds
        self._store = store
        self._finder = finder
        self._is_ready = is_ready
        self._write = write
        self._read: dict[int, float] = {}
        self._put: dict[int, float] = {}
        """Both have tokens, and when each is due, in that order."""
        self._grown = Pulse()
        self._lanes = trio.Semaphore(_LANES)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        self._store.use_listeners.append(self._notice_use)
        try:
            async with trio.open_nursery() as nursery:
                task_status.started()
                while True:
                    while not (self._read or self._put):
                        await self._grown.wait()
                    if not (self._is_ready() and await self._write_due(nursery)):
                        await trio.sleep(self._settle_seconds / 2)
        finally:
            self._store.use_listeners.remove(self._notice_use)

    def _notice_use(self, use: Use, run: Sequence[int], missing: int, now: float) -> None:
        if not run or use is Use.MATCH:
            return
        catalog, tips = self._store.catalog, self._put if use is Use.PUT else self._read
        tips.pop(catalog.tokens[catalog.parents[run[0]]], None)
        tips.setdefault(catalog.tokens[run[-1]], now + self._settle_seconds)
        if len(tips) > _MAX_TIPS:
            del tips[next(iter(tips))]
        self._grown.fire()

    async def _write_due(self, nursery: trio.Nursery) -> bool:
        """Returns whether more may be due."""
        catalog, now = self._store.catalog, trio.current_time()
        batch: list[int] = []
        batch_bytes = 0
        taken: set[int] = set()
        for _ in range(_TIPS_PER_ROUND):
            if not (tip := self._take_due(now)):
                break
            for token in await self._lacking(tip):
                if token in taken or not (block := catalog.resolve(token)):
                    continue
                size = catalog.sizes[block]
                if batch and (batch_bytes + size > PACK_BYTES or len(batch) == MAX_BLOCKS):
                    await self._start(nursery, batch)
                    batch, batch_bytes = [], 0
                taken.add(token)
                batch.append(token)
                batch_bytes += size
        if batch:
            await self._start(nursery, batch)
        return bool(tip)

    def _take_due(self, now: float) -> int:
        for tips in (self._read, self._put) if self._is_ready() else ():
            if tips and tips[token := next(iter(tips))] <= now:
                del tips[token]
                return token
        return 0

    async def _lacking(self, tip: int) -> list[int]:
        """The tokens of the chain's blocks that the tier lacks and could use, head first."""
        await trio.lowlevel.checkpoint()
        catalog, guests = self._store.catalog, self._store.guests
        if not (last := catalog.resolve(tip)) or catalog.scope(last).model == BENCH_MODEL:
            return []
        find, needs = self._finder(), needs_ancestors(catalog.scope(last))
        chain = list(catalog.lineage(last))[::-1]
        has_head = find(catalog.address(chain[0]))
        # Expiry takes a chain from its head and the cap from its tail, so the ends speak for it.
        if has_head and find(catalog.address(last)):
            return []
        if not catalog.tiers[chain[0]] & STORED:
            if needs and not has_head:
                return []
            del chain[0]
        own = (takewhile if needs else filter)(lambda block: block not in guests, chain)
        tokens, lacking = [catalog.tokens[block] for block in own], []
        for count, token in enumerate(tokens, 1):
            if (block := catalog.resolve(token)) and not find(catalog.address(block)):
                lacking.append(token)
            if count % _BLOCKS_PER_STEP == 0:
                await trio.lowlevel.checkpoint()
                find = self._finder()
        return lacking

    async def _start(self, nursery: trio.Nursery, tokens: list[int]) -> None:
        async def write() -> None:
            resolve, guests = self._store.catalog.resolve, self._store.guests
            try:
                await self._write([token for token in tokens if resolve(token) not in guests])
            finally:
                self._lanes.release()

        await self._lanes.acquire()
        nursery.start_soon(write)
