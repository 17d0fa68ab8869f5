"""Lodging in peers' free RAM what this node would lose, or could keep only on a slower disk."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice

import trio

from kvcached.block import Tier
from kvcached.core.delivery import Meter
from kvcached.core.store import Store
from kvcached.services.evictor import Evictor
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.lower import TierWriter
from kvcached.services.tiers.pool.space import LEAD_FRACTION, Space
from kvcached.services.tiers.pool.takers import Taker, Takers
from kvcached.wire.pool import MAX_OFFERED_BLOCKS
from kvcached.wire.table import IN_RAM, IN_SSD, STORED

MAX_OFFERS = 4
"""In flight. Each pins a batch, which is a 32nd of RAM at most."""
_MAX_BATCH_BYTES = 32 << 20
_MAX_BATCH_BLOCKS = MAX_OFFERED_BLOCKS // 2
_MAX_TAKERS_TRIED = 3
_MAX_CHOICES = 128
_SURVEY_SECONDS = 0.25
_MAX_REMEMBERED = 1 << 16
_FASTER = 0.5
"""A peer gets a copy of what the SSD holds only if a read takes this part of the time there."""


class Lodging:
    """Victims become guests here at once, and stay readable until their room is needed."""

    def __init__(
        self,
        store: Store,
        evictor: Evictor,
        writer: TierWriter | None,
        space: Space,
        takers: Takers,
        ssd_rate: Callable[[], float],
    ) -> None:
        """`ssd_rate` gives the bytes a second that reads get from the SSD, or 0."""
        self.lodged_bytes = 0
        self.progress = Pulse()
        self._store = store
        self._evictor = evictor
        self._writer = writer
        self._space = space
        self._takers = takers
        self._ssd_rate = ssd_rate
        self._batch_bytes = min(_MAX_BATCH_BYTES, store.arena.capacity_bytes // 32)
        self._has_takers = False
        self._offers = 0
        self._wanted = Pulse()
        self._slow_ssd_rate = 0.0
        """The SSD's rate, while a peer with room may be much faster."""
        self._written: deque[int] = deque(maxlen=_MAX_REMEMBERED)
        """The tokens of blocks that the SSD has taken meanwhile."""
        self._hosts: OrderedDict[int, Taker] = OrderedDict()
        """By their tokens, where the latest victims are lodged."""
        self._unfinished: tuple[int, Taker | None] = 0, None
        """The block that the last batch needs, and where that batch went."""
        store.ssd_listeners.append(self._notice_write)
        store.guests.listeners.append(self._notice_adoption)
        store.fetch_listeners.append(self._notice_fetch)

    def make_room(self) -> bool:
        self._start_offers()
        return self._offers > 0

    def notice_growth(self) -> None:
        if self._has_takers and self._offers < MAX_OFFERS and self._space.until_lodging_bytes < 0:
            self._wanted.fire()

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._survey)
                while True:
                    await self._wanted.wait()
                    self._start_offers()
        finally:
            self._has_takers = False  # The evictor runs on.

    async def _survey(self) -> None:
        while True:
            await trio.sleep(_SURVEY_SECONDS)
            if self._space.until_lodging_bytes < self._evictor.high_bytes / 2:
                await self._takers.survey()
                self._review()
                rate = self._ssd_rate() if self._has_takers and self._writer else 0
                self._slow_ssd_rate = rate if self._faster_than(rate) else 0
                self._wanted.fire()

    def _review(self) -> None:
        self._has_takers = any(taker.has_room for taker in self._takers)

    def _faster_than(self, rate: float) -> list[Taker]:
        """One that has not been measured gets its turn."""
        now = trio.current_time()
        willing = self._takers.best_first(self._batch_bytes, now)
        return [each for each in willing if each.peer.meter.seconds_per_byte(now) * rate < _FASTER]

    def _notice_write(self, run: Sequence[int], has_arrived: bool) -> None:
        if self._slow_ssd_rate and has_arrived:
            catalog = self._store.catalog
            self._written += [catalog.tokens[b] for b in run if catalog.tiers[b] & IN_RAM]

    def _notice_adoption(self, run: Sequence[int], are_foreign: bool) -> None:
        catalog = self._store.catalog
        for block in () if are_foreign else run:
            if taker := self._hosts.pop(catalog.tokens[block], None):
                taker.taken_back.append(catalog.address(block))
                self._takers.note_spare_copy(taker)

    def _notice_fetch(self, run: Sequence[int], origin: Tier) -> None:
        is_relevant = self._has_takers and run and origin is Tier.REMOTE
        if is_relevant and (taker := self._takers.holder(self._store.catalog.address(run[0]))):
            self._takers.note_spare_copy(taker)

    def _note_placed(self, taker: Taker, blocks: list[int]) -> None:
        store, hosts = self._store, self._hosts
        store.guests.unplaced.difference_update(blocks)
        unsaved = [block for block in blocks if not store.catalog.tiers[block] & IN_SSD]
        hosts.update(dict.fromkeys(map(store.catalog.tokens.__getitem__, unsaved), taker))
        while len(hosts) > _MAX_REMEMBERED:
            hosts.popitem(last=False)
        self._notice_adoption([block for block in unsaved if block not in store.guests], False)

    def _start_offers(self) -> None:
        catalog, arena = self._store.catalog, self._store.arena
        while self._has_takers and self._offers < MAX_OFFERS:
            if (bar := self._bar()) is not None and (batch := self._victims(bar)):
                last_use = min(bar, catalog.touches[batch[0]])
                takers = self._keeping_runs_whole(batch, last_use)
            elif batch := self._copies():
                takers = self._faster_than(self._slow_ssd_rate)
            else:
                return
            slots = [catalog.pages[block] for block in batch]
            for slot in slots:
                arena.pin(slot)
            self._offers += 1
            if takers:
                takers[0].free_bytes -= catalog.bytes_of(batch)
            self._nursery.start_soon(self._lodge, [catalog.tokens[b] for b in batch], slots, takers)

    def _keeping_runs_whole(self, batch: list[int], last_use: float) -> list[Taker]:
        """On one host a chain goes from its end. Spread over several, it could lose its middle."""
        takers = self._takers.best_first(self._batch_bytes, last_use)
        parent, host = self._unfinished
        if host in takers and parent in batch:
            takers.sort(key=lambda taker: taker is not host)
        self._unfinished = self._store.catalog.needs[batch[0]], next(iter(takers), None)
        return takers

    def _bar(self) -> float | None:
        """Victims may displace the guests last used before this time. None if none should go."""
        store, space = self._store, self._space
        if (short_bytes := -space.until_lodging_bytes - store.saved.bytes) <= 0:
            return None
        if not (store.can_spill and self._writer):
            return math.inf
        # A large SSD is written far ahead, so only one that has fallen behind gets here.
        ready_bytes = store.arena.free_bytes + store.guests.bytes + store.saved.bytes
        is_short = ready_bytes < LEAD_FRACTION * store.arena.capacity_bytes
        if (store.has_large_ssd or is_short) and not self._writer.has_capacity:
            return math.inf
        # On a full SSD each victim costs the coldest block there, and a guest may be colder.
        is_roomy = (
            space.free_ssd_bytes or store.has_large_ssd or short_bytes <= store.spilling_bytes
        )
        return None if is_roomy else space.horizon(trio.current_time())

    def _victims(self, bar: float) -> list[int]:
        """Make a batch of victims guests. The warmest come first, and ancestors before the rest."""
        store, catalog, now = self._store, self._store.catalog, trio.current_time()

        def is_in_use(block: int) -> bool:
            return store.is_pinned(block) or block in store.expected

        def is_spared(leaf: int) -> bool:
            """What the SSD holds, and what its blocks need, stays here."""
            children = filter(catalog.needs.__getitem__, catalog.children(leaf))
            is_needed = any(child not in store.guests for child in children)
            return is_needed or bool(catalog.tiers[leaf] & IN_SSD) or is_in_use(leaf)

        batch: list[int] = []
        wanted_bytes, unfinished = self._batch_bytes, self._unfinished[0]
        store.settle(now)
        with closing(store.ram_victims.choices(now, is_spared)) as choices:
            for choice in islice(choices, _MAX_CHOICES):
                last_use = min(now, catalog.touches[choice])
                if not self._takers.best_first(self._batch_bytes, min(bar, last_use)):
                    break
                if unfinished in batch and choice != catalog.needs[batch[-1]]:
                    break  # The next run may go to another host than the rest of this one.
                room = _MAX_BATCH_BLOCKS - len(batch)
                for tail in store.ram_victims.tails(choice, wanted_bytes, is_in_use, room):
                    if is_spared(tail[0]):
                        continue  # Another rank's.
                    store.make_guests(tail, last_use, now)
                    store.guests.unplaced.update(tail)
                    if not store.broken.is_broken[choice]:
                        wanted_bytes -= catalog.bytes_of(tail)
                        batch += tail
                if wanted_bytes <= 0 or len(batch) >= _MAX_BATCH_BLOCKS:
                    break
        return batch[::-1][:MAX_OFFERED_BLOCKS]

    def _copies(self) -> list[int]:
        catalog, size = self._store.catalog, 0
        batch: list[int] = []
        while self._written and size < self._batch_bytes and len(batch) < _MAX_BATCH_BLOCKS:
            block = catalog.resolve(self._written.popleft())
            if self._slow_ssd_rate and catalog.tiers[block] & STORED == STORED:
                batch.append(block)
                size += catalog.sizes[block]
        return batch

    async def _lodge(self, tokens: list[int], slots: list[int], takers: list[Taker]) -> None:
        store, resolve = self._store, self._store.catalog.resolve
        try:
            for taker in takers[:_MAX_TAKERS_TRIED]:
                began = trio.current_time()
                placed, tokens = await self._takers.place(taker, tokens, store.catalog.last_used)
                blocks = list(map(resolve, placed))
                self.lodged_bytes += (size := sum(map(store.catalog.sizes.__getitem__, blocks)))
                if self._slow_ssd_rate and size:
                    _measure_if_new(taker.peer.meter, size, began)
                self._note_placed(taker, blocks)
                if not tokens:
                    break
                if not placed:
                    self._takers.rest(taker)
            if store.can_spill:
                store.adopt(list(filter(None, map(resolve, tokens))), trio.current_time())
        finally:
            store.arena.unpin_all(slots)
            self._offers -= 1
            self._review()
            self.progress.fire()
            self._wanted.fire()


def _measure_if_new(meter: Meter, size: int, began: float) -> None:
    """No read prefers a peer to the SSD until it has a rate, so the way there stands in for one."""
    if not (meter.queued_bytes or meter.seconds_per_byte(trio.current_time())):
        meter.begin(size, began)
        meter.end(size, trio.current_time())
