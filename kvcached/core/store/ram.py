"""The transitions of a block's copy in RAM."""

from collections.abc import Container, Sequence
from itertools import takewhile

from kvcached.block import Tier, padded_sum
from kvcached.core.catalog import NewChain, Times
from kvcached.core.flat import scatter
from kvcached.core.states import (
    RamMove,
    RamState,
)
from kvcached.core.store.holdings import WRITING, Holdings
from kvcached.stats import Loss
from kvcached.wire.record_columns import Records
from kvcached.wire.table import IN_RAM, IN_SSD

_SHARED_USE_SECONDS = 0.1


class RamTransitions(Holdings):
    """The moves of `RAM_MOVES`."""

    def take_free(self, size: int, count: int, node: int | None = None) -> list[int]:
        """Up to `count` pinned slots, as far as free room and the catalog's size allow."""
        return self.arena.allocate(size, min(count, self.free_ram_entries), node)

    @property
    def free_ram_entries(self) -> int:
        return self.limits.ram_blocks - self.arena.slots

    def add_to_ram(self, run: Sequence[int], slots: Sequence[int]) -> None:
        """Make the bytes in reserved slots visible. `settle_in_ram` must follow."""
        self._ram.move(RamMove.ADD, run)
        if saved := [block for block in run if self.catalog.tiers[block] & IN_SSD]:
            self.saved.add(saved)
        self._enter_ram(run, slots)

    def add_chain(self, chain: NewChain, parent: int, now: float) -> list[int]:
        """`describe` and `add_to_ram` for a chain that the catalog does not know at all."""
        run = self.catalog.enter_chain(chain, parent, now)
        self._ram.move(RamMove.ADD, run)
        self.arena.bind(chain.slots, run)
        self._own_in_ram(run)
        self.marks.observe(chain.first_put_ns)
        self.broken.note_arrival(run[0])
        self.ram_blocks += len(run)
        self.held_bytes += padded_sum(chain.sizes)
        for listener in self.listeners:
            for block in run:
                listener(block, 0, IN_RAM)
        return run

    def add_warm(self, records: Records, last_uses: Times) -> list[int]:
        """`describe` and `add_to_ram` for many, of which no tier holds any digest.

        Each record's location is its slot. Listeners hear of them before they have their parents.
        """
        run = self._describe_records(records, last_uses)
        self.add_to_ram(run, records.column("location"))
        self.catalog.adopt_all(run, records)
        for block in run:
            self.broken.note_arrival(block)
        return run

    def settle_in_ram(self, run: Sequence[int], now: float) -> None:
        """Make new blocks victims. A policy must have heard of their put before that."""
        self._ram.move(RamMove.SETTLE, run)
        self.ram_victims.add(run, now)

    def begin_load(self, run: Sequence[int]) -> None:
        """A load ends with `end_load`, or when its block leaves the SSD."""
        self._ram.move(RamMove.BEGIN_LOAD, run)

    def end_load(self, run: Sequence[int], slots: Sequence[int], now: float) -> None:
        """Make blocks visible that were read from the SSD into reserved slots."""
        self._ram.move(RamMove.END_LOAD, run)
        # Each new time means a walk up the chain, so the pieces of one long read share theirs.
        shared = self.catalog.touches[self.catalog.parents[run[0]]]
        self.recency.touch(run, shared if 0 < now - shared < _SHARED_USE_SECONDS else now)
        self.counters.promotions += len(run)
        self.saved.add(run[::-1])
        self._enter_ram(run, slots)
        self.record_fetch(run, Tier.SSD)
        self.ram_victims.add(run, now)

    def record_fetch(self, run: Sequence[int], origin: Tier) -> None:
        for listener in self.fetch_listeners:
            listener(run, origin)

    def begin_save(self, run: Sequence[int], now: float) -> None:
        """A write ends with `end_write`, or when its block is removed."""
        self.adopt(run, now)
        self._ram.move(RamMove.BEGIN_SAVE, run)
        self._count_writes(run, 1)
        self.priority.note_write(run, now)

    def begin_spill(self, run: Sequence[int], now: float) -> None:
        """`begin_save` for victims, which go on standby once they are written."""
        self._ram.move(RamMove.BEGIN_SPILL, run)
        self._count_writes(run, 1)
        self.priority.note_write(run, now)
        self.ram_victims.discard(run, now)

    def end_write(self, run: Sequence[int], used: Container[int], now: float) -> None:
        """End writes, whether or not they reached the SSD. Those `used` meanwhile are kept."""
        states, tiers = self.ram_states, self.catalog.tiers
        spills = [block for block in run if states[block] == RamState.SPILLING]
        self._count_writes(run, -1)
        self._ram.move(RamMove.END_WRITE, run)
        self.ram_victims.add([b for b in spills if b in used or not tiers[b] & IN_SSD], now)
        self.stand_by([b for b in spills if b not in used and tiers[b] & IN_SSD], now)

    def stand_by(self, run: Sequence[int], now: float) -> None:
        """Line up victims that the SSD holds to be the next that give way."""
        self._ram.move(RamMove.STAND_BY, run)
        self.ram_victims.discard(run, now)
        self.saved.stand_by(run)

    def revive(self, run: Sequence[int], now: float) -> None:
        """Of the blocks in both tiers, make these the last to give way, and end their standby."""
        if revived := self.saved.use(run):
            self._ram.move(RamMove.REVIVE, revived)
            self.ram_victims.add(revived, now)

    def make_guests(self, run: Sequence[int], last_use: float, now: float) -> None:
        """Let blocks that only RAM holds stay for as long as nothing else wants their room."""
        self._ram.move(RamMove.MAKE_GUEST, run)
        self.ram_victims.discard(run, now)
        self.guests.add(run, last_use)
        if self.tenants.is_on:
            self.tenants.count_ram(run, -1)
            self.tenants.disown(run)

    def adopt(self, run: Sequence[int], now: float) -> None:
        """Make the guests among `run`, and those that it needs, this node's own."""
        if not (self.guests.bytes and run):
            return
        is_guest, catalog = self.guests.__contains__, self.catalog
        found = dict.fromkeys(filter(is_guest, run))
        for parent in set(map(catalog.needs.__getitem__, run)):
            for block in takewhile(is_guest, catalog.requirements(parent)):
                if block in found:
                    break
                found[block] = None
        if adopted := list(found):
            self._ram.move(RamMove.ADOPT, adopted)
            self.guests.discard(adopted)
            self._own_in_ram(adopted)
            self.ram_victims.add(adopted, now)
            for listener in self.guests.listeners:
                listener(adopted, False)

    def evict_guests(self, run: Sequence[int], now: float) -> None:
        """Those that no peer has taken yet count as dropped."""
        self._ram.move(RamMove.EVICT_GUEST, run)
        self.counters.ram_evictions += len(run)
        if run[0] in self.guests.unplaced:
            self.counters.dropped += self._leave_ram(run, now, self._shortage)
        else:
            self._leave_ram(run, now, Loss.GUEST)

    def evict(self, run: Sequence[int], now: float, cause: Loss | None = None) -> None:
        """Take blocks out of RAM for their room. Those that the SSD lacks count as dropped."""
        self._ram.move(RamMove.EVICT, run)
        if not cause or not (self.limits.ssd_bytes or cause is Loss.TENANT_LIMIT):
            cause = self._shortage
        self.counters.ram_evictions += len(run)
        self.counters.dropped += self._leave_ram(run, now, cause)

    def remove_from_ram(self, run: Sequence[int], now: float, cause: Loss = Loss.CLEARED) -> None:
        """Take blocks out of RAM, even if they are pinned or being written."""
        self._count_writes(run, -1)
        self._ram.move(RamMove.REMOVE, run)
        self._leave_ram(run, now, cause)

    @property
    def _shortage(self) -> Loss:
        """Why a block is lost that gives up its RAM now."""
        if not self.limits.ssd_bytes:
            return Loss.RAM_FULL
        return Loss.SSD_TOO_SLOW if self.can_spill else Loss.SSD_FAILED

    def _count_writes(self, run: Sequence[int], sign: int) -> None:
        states, bytes_of, spilling = self.ram_states, self.catalog.bytes_of, RamState.SPILLING
        if writing := [block for block in run if states[block] in WRITING]:
            self.writing_bytes += sign * bytes_of(writing)
            self.spilling_bytes += sign * bytes_of([b for b in writing if states[b] == spilling])
            self.writing_footprint += sign * self.footprint_of(writing)
            if self.tenants.is_on:
                self.tenants.count_writes(writing, sign)

    def _own_in_ram(self, run: Sequence[int]) -> None:
        if self.tenants.is_on:
            self.tenants.assign(run)
            self.tenants.count_ram(run, 1)

    def _enter_ram(self, run: Sequence[int], slots: Sequence[int]) -> None:
        self.arena.bind(slots, run)
        scatter(self.catalog.pages, run, slots)  # Clients do not use them until the tiers say so.
        self.ram_blocks += len(run)
        if self.tenants.is_on:
            self.tenants.count_ram(run, 1)
        self._toggle_ram(run)

    def _leave_ram(self, run: Sequence[int], now: float, cause: Loss) -> int:
        """Returns how many of them had no other copy."""
        catalog = self.catalog
        self.ram_victims.discard(run, now)
        if self.guests.bytes:
            self.guests.discard(run)
        if self.tenants.is_on:
            self.tenants.count_ram(run, -1)
        self.ram_blocks -= len(run)
        if len(run) > 1 and catalog.is_bare_tail(run, IN_RAM):
            lost = len(run)
            self._lose(run, now, cause)
            self._toggle_ram(run)
            self._discard_tail(run)
        else:
            unsaved = [block for block in run if not catalog.tiers[block] & IN_SSD]
            if (lost := len(unsaved)) < len(run):
                self.saved.discard(saved := [b for b in run if catalog.tiers[b] & IN_SSD])
                self._toggle_ram(saved)
            if unsaved:
                self._lose(unsaved, now, cause)
            for block in unsaved:
                self._remove(block, IN_RAM)
        # Only now that the generations have moved may the slots be reused.
        self.arena.unbind(list(map(catalog.pages.__getitem__, run)))
        return lost

    def _toggle_ram(self, run: Sequence[int]) -> None:
        tiers = self.catalog.tiers
        self.catalog.toggle(run, IN_RAM)
        for listener in self.listeners:
            for block in run:
                listener(block, (after := tiers[block]) ^ IN_RAM, after)
