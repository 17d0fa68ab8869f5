"""`drain`: handing what this node holds to peers or the object tier, most useful first."""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import takewhile

import numpy as np
import trio

from kvcached.cluster.peers import Contact, Peers
from kvcached.core.flat import integers
from kvcached.services.sweep import ancestors_first, sweep
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.pool.drain_report import Amount, DrainReport
from kvcached.services.tiers.pool.takers import Taker, Takers
from kvcached.wire.local import MAX_PREFIX_BLOCKS
from kvcached.wire.pool import LEAVING, MAX_OFFERED_BLOCKS
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

NO_ROOM = "no peer had room for them, or only warmer blocks to give up"
NO_PARENT = "an earlier block of their prompt was not placed"
NO_TIME = "time ran out"
GONE = "they were evicted or cleared first"

_MAX_BATCHES = 4
"""In flight."""
_MAX_BATCH_BYTES = 32 << 20
_MAX_TAKERS_TRIED = 8
_PASSES = 3
"""Each after the first takes what was put during the one before."""
_SURVEY_SECONDS = 0.5
_PAUSES_SECONDS = (0, 0.1, 1, 2, 4)
"""Before each try of a batch."""


class Drain:
    """One drain. The node keeps its blocks and goes on serving."""

    def __init__(
        self, tiers: TierManager, peers: Peers, takers: Takers, *, keeps_ssd: bool, keeps_ram: bool
    ) -> None:
        self.report = DrainReport()
        self._tiers = tiers
        self._store = tiers.store
        self._catalog = catalog = tiers.store.catalog
        self._peers = peers
        self._takers = takers
        self._keeps_ssd, self._keeps_ram = keeps_ssd, keeps_ram
        self._batch_bytes = min(_MAX_BATCH_BYTES, tiers.store.arena.capacity_bytes // 32)
        # Each holds a block's token, by the block's number, so a reused number is not mistaken.
        self._wanted = integers("Q", catalog.capacity)
        self._begun = integers("Q", catalog.capacity)
        self._failed = integers("Q", catalog.capacity)
        self._promised: defaultdict[Taker, set[int]] = defaultdict(set)
        self._retained_ends: set[int] = set()
        self._last_uses = np.zeros(0)
        """As the pass found them: reading a block from the SSD to send it looks like a use."""

    async def run(self, seconds: float) -> None:
        leftover = NO_TIME
        try:
            with trio.move_on_after(seconds):
                if not self._keeps_ram:
                    await self._drain()
                leftover = GONE
        finally:
            self.report.close(leftover)
            self.report.problems |= {t.peer.node_id: t.problem for t in self._takers if t.problem}
            for peer in self._peers:
                if peer.contact not in (Contact.FOLLOWED, Contact.DUPLICATE):
                    self.report.problems[peer.node_id] = peer.contact.value

    async def _drain(self) -> None:
        order, ends, drives = await self._list(), await self._list_retained(), self._tiers.drives
        for _ in range(len(self._peers.by_endpoint)):
            if not await self._takers.survey():
                break
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_surveying)
            for passes_left in reversed(range(_PASSES)):
                for token in ends:
                    await self._hand_over_retained(token)
                await self._hand_over_all(order)
                if drives:
                    await drives.listed()
                if passes_left:
                    order, ends = await self._list(), await self._list_retained()
            nursery.cancel_scope.cancel()

    async def _keep_surveying(self) -> None:
        while True:
            await trio.sleep(_SURVEY_SECONDS)
            await self._takers.survey()

    async def _list(self) -> Iterator[int]:
        """Count the blocks that are new to this drain, and list them, the latest used first."""
        catalog = self._catalog
        while not self._store.recency.settle():
            await trio.lowlevel.checkpoint()
        end, wanted = catalog.end, np.asarray(self._wanted)
        tiers, tokens = np.asarray(catalog.tiers)[:end] & STORED, np.asarray(catalog.tokens)[:end]
        is_at_stake = tiers == IN_RAM if self._keeps_ssd else tiers != 0
        new = np.flatnonzero(is_at_stake & (wanted[:end] != tokens))
        wanted[new] = tokens[new]
        self.report.wanted.add(len(new), int(np.asarray(catalog.sizes)[new].sum()))
        self._last_uses = np.asarray(catalog.touches)[:end].copy()
        order = await trio.to_thread.run_sync(np.argsort, -self._last_uses[new], -1, "stable")
        return ancestors_first(catalog, map(int, new[order]))

    async def _list_retained(self) -> list[int]:
        """The tokens of the blocks in which retained prefixes end, if new to this drain."""
        retention, tokens, ends = self._tiers.retention, self._catalog.tokens, list[int]()
        if retention and not self._keeps_ssd and retention.held_bytes:

            def add_ends(run: list[int]) -> None:
                now = trio.current_time()
                ends.extend(tokens[block] for block in run if retention.prefix_end(block) > now)

            await sweep(self._catalog, IN_SSD, add_ends, 1024)
        ends = [token for token in ends if token not in self._retained_ends]
        self._retained_ends.update(ends)
        self.report.retained_prefixes += len(ends)
        return ends

    async def _hand_over_retained(self, token: int) -> None:
        """One peer must hold a whole prefix to promise it. If none will, it goes like any other."""
        catalog, retention = self._catalog, self._tiers.retention
        assert retention
        if not (last := catalog.resolve(token)):
            self.report.retained_prefixes -= 1
            return
        until, layer = retention.prefix_end(last), catalog.first_layers[last]
        prefix = list(takewhile(retention.__contains__, catalog.lineage(last)))[::-1]
        tokens, digests = [catalog.tokens[b] for b in prefix], list(map(catalog.digest, prefix))
        takers = sorted(self._takers, key=lambda taker: -taker.retain_bytes)[:_MAX_TAKERS_TRIED]
        for taker in takers if len(prefix) <= MAX_PREFIX_BLOCKS else ():
            if taker.retain_bytes < self._footprint_on(taker, tokens) or not await self._send_whole(
                taker, tokens
            ):
                continue
            if await self._takers.retain(
                taker, digests, layer, max(0, until - trio.current_time())
            ):
                self.report.retained_prefixes_kept += 1
                self._promised[taker].update(tokens)
                self._count(self.report.to_peers, list(filter(self._begin, self._held(tokens))))
                return
            self.report.problems[taker.peer.node_id] = taker.problem

    def _footprint_on(self, taker: Taker, tokens: list[int]) -> int:
        """What retaining these would add there. A peer with no SSD has room for not even 1."""
        new = [token for token in tokens if token not in self._promised[taker]]
        return max(1, self._store.footprint_of(self._held(new)))

    async def _send_whole(self, taker: Taker, tokens: list[int]) -> bool:
        async for batch in self._batches(iter(self._held(tokens))):
            _, left = await self._takers.place(taker, batch, lambda block: math.inf)
            if left:
                return False
        return True

    async def _hand_over_all(self, order: Iterator[int]) -> None:
        turns = trio.Semaphore(_MAX_BATCHES)

        async def hand_over(tokens: list[int]) -> None:
            try:
                await self._hand_over(tokens)
            finally:
                turns.release()

        async with trio.open_nursery() as nursery:
            async for batch in self._batches(order, self._begin):
                await turns.acquire()
                nursery.start_soon(hand_over, batch)

    def _begin(self, block: int) -> bool:
        """Whether it is wanted, and has not had its turn."""
        token = self._catalog.tokens[block]
        is_due = self._wanted[block] == token != self._begun[block]
        self._begun[block] = token if is_due else self._begun[block]
        return is_due and bool(self._catalog.tiers[block] & STORED)

    async def _batches(
        self, blocks: Iterator[int], is_due: Callable[[int], bool] = bool
    ) -> AsyncIterator[list[int]]:
        """Their tokens."""
        catalog, batch, size = self._catalog, list[int](), 0
        for count, block in enumerate(blocks, 1):
            if is_due(block):
                batch.append(catalog.tokens[block])
                size += catalog.sizes[block]
            if batch and (size >= self._batch_bytes or len(batch) == MAX_OFFERED_BLOCKS):
                yield batch
                batch, size = [], 0
            elif not count % MAX_OFFERED_BLOCKS:
                await trio.lowlevel.checkpoint()
        if batch:
            yield batch

    async def _hand_over(self, tokens: list[int]) -> None:
        catalog, report = self._catalog, self.report
        left = self._with_parents(tokens)
        for pause in _PAUSES_SECONDS:
            await trio.sleep(pause)
            for taker in self._takers_for(self._held(left))[:_MAX_TAKERS_TRIED]:
                placed, left = await self._takers.place(taker, left, self._last_use)
                self._count(report.to_peers, self._held(placed))
            if not self._is_worth_a_retry(self._held(left)):
                break
        if left and (objects := self._tiers.objects):
            saved = set(await objects.save(left))
            self._count(report.to_objects, self._held([*saved]))
            left = [token for token in left if token not in saved]
        for block in self._held(left):
            # A peer that takes nothing, such as one of the first release, may hold it anyway.
            holder = self._takers.holder(catalog.address(block))
            if holder and holder.problem != LEAVING:
                self._count(report.to_peers, [block])
            else:
                self._fail(block, NO_ROOM)

    def _is_worth_a_retry(self, left: list[int]) -> bool:
        """A peer may have been busy, or its SSD slow to make way."""
        if not left:
            return False
        size, last_use = self._catalog.bytes_of(left), self._last_use(left[0])
        willing = [t for t in self._takers if t.free_bytes >= size or t.coldest < last_use]
        return bool(willing) or any(taker.may_recover for taker in self._takers)

    def _with_parents(self, tokens: list[int]) -> list[int]:
        catalog, usable = self._catalog, []
        for block in self._held(tokens):
            parent = catalog.needs[block]
            is_orphan = (
                parent and self._failed[parent] and self._failed[parent] == catalog.tokens[parent]
            )
            if is_orphan or self._store.broken.is_broken[block]:
                self._fail(block, NO_PARENT)
            else:
                usable.append(catalog.tokens[block])
        return usable

    def _takers_for(self, blocks: list[int]) -> list[Taker]:
        """A holder of the first comes first: it needs no bytes, only to hear that they matter."""
        if not blocks:
            return []
        catalog = self._catalog
        takers = self._takers.best_first(self._batch_bytes, self._last_use(blocks[0]))
        if (first := self._takers.holder(catalog.address(blocks[0]))) and not first.problem:
            takers = [first, *(taker for taker in takers if taker is not first)]
        if takers:
            takers[0].free_bytes -= catalog.bytes_of(blocks)
        return takers

    def _last_use(self, block: int) -> float:
        return float(self._last_uses[block])

    def _held(self, tokens: Sequence[int]) -> list[int]:
        return list(filter(None, map(self._catalog.resolve, tokens)))

    def _count(self, amount: Amount, blocks: Sequence[int]) -> None:
        amount.add(len(blocks), sum(map(self._catalog.sizes.__getitem__, blocks)))

    def _fail(self, block: int, reason: str) -> None:
        self._failed[block] = self._catalog.tokens[block]
        self._count(self.report.unplaced[reason], [block])
