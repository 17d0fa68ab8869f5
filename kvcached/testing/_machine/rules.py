"""What clients, time and a faulty disk can do to a node, and what each action must achieve."""

import functools
import math
from collections.abc import Awaitable, Callable, Iterable
from itertools import compress
from typing import Any, ClassVar

import attrs
import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from kvcached.abc import Policy, PolicySettings, Tier, Use, checksum
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.admission import Put
from kvcached.core.states import RamState
from kvcached.core.tenancy.accounts import Quotas
from kvcached.errors import FlushError
from kvcached.stats import Loss
from kvcached.testing._machine.blocks import BY_ADDRESS, CHAIN_BLOCKS, CHAINS, LAYERS, MODELS, Block
from kvcached.testing._machine.ledger import TIER_BITS, Departure, Hold, Ledger
from kvcached.testing._machine.node import Config, Node, Plugins
from kvcached.testing._machine.watched_policy import WatchedPolicy
from kvcached.wire.local import HELD
from kvcached.wire.selector import Selector
from kvcached.wire.table import IN_RAM, IN_SSD

_TTL_SECONDS = 100
_PATIENCE_SECONDS = 4
_AMPLE_BYTES = 1024 * PAGE_BYTES

_SSD_BYTES = st.sampled_from([_AMPLE_BYTES, 64 * PAGE_BYTES, 20 * PAGE_BYTES, 0])
_TENANTS = st.sampled_from(
    [
        {},
        {},
        {"a": (0.4, 1.0)},
        {"b": (0.0, 0.25)},
        {"a": (0.25, 0.5), "b": (0.25, 0.25)},
        {"a": (0.5, 1.0), "b": (0.3, 1.0), "c": (0.2, 0.6)},
    ]
)
_CONFIGS = st.builds(
    Config,
    ram_bytes=st.sampled_from([24 * PAGE_BYTES, 64 * PAGE_BYTES]),
    ssd_bytes=_SSD_BYTES,
    ttl_seconds=st.sampled_from([_TTL_SECONDS, 0]),
    watermark=st.sampled_from([0.5, 0.9]),
    runs_evictor=st.booleans(),
    tenants=_TENANTS,
)
_RUNS = st.builds(
    lambda chain, start, length: CHAINS[chain][start : start + CHAIN_BLOCKS - length],
    st.integers(0, len(CHAINS) - 1),
    st.sampled_from([0, 0, 0, 1, 2, 4]),
    st.integers(0, CHAIN_BLOCKS - 1),
)
_PICKS = st.integers(0, 63)
_FAULTS = {
    "failing_writes": 2,
    "short_writes": 2,
    "failing_reads": 2,
    "failing_syncs": 1,
    "space_bytes": 12 * PAGE_BYTES,
    "bytes_per_second": 2 * PAGE_BYTES,
}


@attrs.frozen
class _Reservation:
    put: Put
    run: list[Block]
    slots: list[int]
    holds: list[Hold]
    clears: int


def _step(action: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Run an action on the node's loop, a second after the last, and check every invariant."""

    @functools.wraps(action)
    def step(self: "EvictionMachine", **arguments: Any) -> None:
        act = functools.partial(action, self, **arguments)
        self._loop.call(self._pass_a_second, act, self._check)

    # Or hypothesis would take it for the coroutine function that it wraps.
    del step.__wrapped__
    return step


class EvictionMachine(RuleBasedStateMachine):
    plugins: ClassVar[Plugins]
    coldest_first: ClassVar[bool]

    def __init__(self) -> None:
        super().__init__()
        self._node = Node(attrs.evolve(self.plugins, policy=self._watch_policy))
        self._loop, self._disk = self._node.loop, self._node.disk
        self._ledger = Ledger(self._node)
        self._reservations: list[_Reservation] = []
        self._older_index: list[tuple[bytes, bytes]] = []

    def teardown(self) -> None:
        self._node.close()

    @initialize(config=_CONFIGS, spilled=st.sampled_from([3, 6, 0]), fresh=st.sampled_from([3, 0]))
    def start(self, config: Config, spilled: int, fresh: int) -> None:
        """Begin with full tiers, which single steps would seldom reach."""

        async def start() -> None:
            await self._node.start(config)
            self._ledger.attach()

        self._loop.call(start)
        for count, chain in enumerate(CHAINS[::-1][: spilled + fresh]):
            self.put(run=chain)
            if count < spilled:
                self.tick()

    @rule(run=_RUNS)
    @_step
    async def put(self, run: list[Block]) -> None:
        ledger = self._ledger
        largest, counters = self._largest_unpinned(), self._node.store.counters
        is_hopeless, evictions = largest < min(b.size for b in run), counters.ram_evictions
        largest = self._largest_unpinned(also=ledger.needed_by_pins())
        is_owed_room = run[0].parent is None and largest >= padded(run[0].size)
        is_owed_room = is_owed_room and self._has_claim_to_room(run[0])
        was_unpinned, dropped = not self._node.store.arena.pinned_bytes, counters.dropped
        own = [block for block in run if block in ledger.tiers]
        for ancestor in run[0].lineage()[1:]:
            if ancestor not in ledger.tiers:
                break
            own.append(ancestor)
        # With no `await` here, neither the evictor nor the disk can have had a turn.
        reservation = self._reserve(run)
        if was_unpinned and counters.dropped > dropped:
            self._check_room_was_used(reservation)
        stored = self._commit(reservation)
        assert stored or not is_owed_room, "a put stored nothing, although it could take room"
        assert not is_hopeless or counters.ram_evictions == evictions, "a put evicted in vain"
        assert all(block in ledger.tiers for block in own), "a put dropped its own chain"

    @rule(run=_RUNS)
    @_step
    async def reserve(self, run: list[Block]) -> None:
        self._reservations.append(self._reserve(run))

    @rule(pick=_PICKS, abort=st.booleans())
    @_step
    async def end_reservation(self, pick: int, abort: bool) -> None:
        if not self._reservations:
            return
        reservation = self._reservations.pop(pick % len(self._reservations))
        if abort:
            self._forget(reservation)
            self._node.tiers.admission.abort(reservation.slots)
        else:
            self._commit(reservation)

    @rule(pick=_PICKS, whole_chain=st.booleans(), keep_pin=st.booleans())
    @_step
    async def read_a_stored_block(self, pick: int, whole_chain: bool, keep_pin: bool) -> None:
        if block := self._pick(IN_RAM | IN_SSD, pick):
            await self._read(block.lineage()[::-1] if whole_chain else [block], keep_pin)

    @rule(run=_RUNS)
    @_step
    async def read(self, run: list[Block]) -> None:
        await self._read(run, keep_pin=False)

    @rule()
    @_step
    async def unpin(self) -> None:
        for hold in [hold for hold in self._ledger.holds if not hold.is_reservation]:
            self._ledger.holds.remove(hold)
            self._node.store.arena.unpin(hold.slot)

    @rule()
    @_step
    async def tick(self) -> None:
        node, ledger = self._node, self._ledger
        is_quick = self._is_quick()
        overdue = {block for block in ledger.held_in(IN_SSD) if ledger.is_expired(block)}
        is_ample = node.store.ssd_cap_bytes == _AMPLE_BYTES
        await node.tenants.settle()
        await node.tiers.evictor.tick()
        overdue -= {gone.block for gone in ledger.departures if gone.tier == IN_SSD}
        assert not overdue, f"{overdue} outlived their time on the SSD"
        if is_quick:
            arena = node.store.arena
            kept = arena.pinned_bytes + node.store.expected.size_bytes
            kept += sum(padded(block.size) for block in ledger.needed_by_pins())
            self._check_limits(kept)
            tenants = node.store.tenants.by_name.values()
            kept += sum(min(tenant.ram.held, tenant.ram.reserved) for tenant in tenants)
            limit = max(node.config.watermark * node.config.ram_bytes, kept)
            own_bytes = arena.used_bytes - node.store.guests.bytes
            assert own_bytes <= limit, "a tick ended above the watermark"
            # Reservations are parts of the cap, which a full file system lowers for a while.
            if node.config.ssd_bytes == _AMPLE_BYTES and (is_ample or not node.config.tenants):
                lost = {g.cause for g in ledger.departures if not g.was_guest} - {
                    None,
                    Loss.EXPIRED,
                }
                assert lost <= {Loss.BROKEN_CHAIN}, "a tick dropped what it could spill"

    @rule(seconds=st.sampled_from([0.45 * _TTL_SECONDS, 0.9 * _TTL_SECONDS, 1e7]))
    @_step
    async def wait(self, seconds: float) -> None:
        self._loop.jump(seconds)

    @rule()
    @_step
    async def flush(self) -> None:
        ledger, owed = self._ledger, self._ledger.held_in(IN_RAM)
        must_succeed = self._is_quick() and self._node.config.ssd_bytes == _AMPLE_BYTES
        try:
            await self._node.tiers.flush(_PATIENCE_SECONDS)
        except FlushError as error:
            assert not must_succeed, f"flush failed: {error}"
        else:
            unsaved = [b for b in owed - ledger.held_in(IN_SSD) if not ledger.may_be_expired(b)]
            assert not unsaved, f"flush returned without {unsaved}"

    @rule(model=st.sampled_from([*MODELS, None]))
    @_step
    async def clear(self, model: str | None) -> None:
        self._ledger.clears.update([model] if model else MODELS)
        await self._node.tiers.clear(Selector(model), _PATIENCE_SECONDS, "a check")

    @rule(tenants=_TENANTS)
    @_step
    async def reload(self, tenants: Quotas) -> None:
        node = self._node
        node.config = attrs.evolve(node.config, tenants=tenants)
        self._ledger.shares.under_ssd_limit.clear()
        node.tenants.configure(tenants, node.config.watermark)
        await node.tenants.settle()
        assert node.store.tenants.by_name.keys() == tenants.keys(), "a reload had no effect"

    @rule(pick=_PICKS, is_unplaced=st.booleans())
    @_step
    async def make_guests(self, pick: int, is_unplaced: bool) -> None:
        """Of a block and all that need it, as when a peer lodges them or is to take them."""
        store, ledger, now = self._node.store, self._ledger, trio.current_time()
        own = ledger.tiers.keys() - ledger.shares.guests
        entries = {block: store.catalog.find(*block.address) for block in own}
        able = {
            block
            for block, entry in entries.items()
            if ledger.tiers[block] == IN_RAM and store.ram_states[entry] == RamState.RESIDENT
        }
        able -= {above for block in own - able for above in block.lineage()}
        if able:
            top = sorted(able, key=lambda block: block.address)[pick % len(able)]
            blocks = sorted((b for b in able if top in b.lineage()), key=lambda b: b.address)
            store.make_guests(run := [entries[block] for block in blocks], now - pick, now)
            store.guests.unplaced.update(run if is_unplaced else ())
            ledger.shares.guests.update(blocks)

    @rule(run=_RUNS)
    @_step
    async def toggle_on_gpu(self, run: list[Block]) -> None:
        store, block = self._node.store, run[0]
        entry = store.catalog.entry_at(*block.address)
        self._ledger.on_gpu ^= {block}
        if block in self._ledger.on_gpu:
            store.add_to_gpu(entry, block.size, trio.current_time())
        else:
            store.remove_from_gpu(entry)

    @rule(fault=st.sampled_from(["stall", "stall", *_FAULTS]))
    @_step
    async def break_the_disk(self, fault: str) -> None:
        if fault == "stall":
            self._disk.stall()
        else:
            setattr(self._disk, fault, _FAULTS[fault])

    @rule()
    @_step
    async def mend_the_disk(self) -> None:
        self._disk.mend()

    @rule(pick=_PICKS, silently=st.booleans())
    @_step
    async def damage_a_copy(self, pick: int, silently: bool) -> None:
        if block := self._pick(IN_SSD, pick):
            (self._disk.corrupt if silently else self._disk.lose)(block.address)

    @rule(
        index=st.sampled_from(["kept", "kept", "lost", "stale"]), ssd_bytes=st.none() | _SSD_BYTES
    )
    @_step
    async def restart(self, index: str, ssd_bytes: int | None) -> None:
        node, ledger, disk = self._node, self._ledger, self._disk
        await node.stop()
        disk.mend()
        self._reservations.clear()
        saved, copies, used_bytes = ledger.held_in(IN_SSD), set(disk.copies), disk.used_bytes
        records = list(node.index.scan())
        if index != "kept":
            await node.index.apply([(key, None) for key, _ in records])
            await node.index.apply(self._older_index if index == "stale" else [])
        self._older_index = records
        for block in BY_ADDRESS.values():
            if index == "kept" and block in saved:
                ledger.used_since[block] -= (node.config.ttl_seconds or math.inf) / 20
            else:
                ledger.used_since[block], ledger.unused_since[block] = -math.inf, math.inf
        config = (
            node.config if ssd_bytes is None else attrs.evolve(node.config, ssd_bytes=ssd_bytes)
        )
        await node.start(config)
        ledger.attach()
        for name, tenant in node.store.tenants.by_name.items():
            own = [address for address, _ in copies if BY_ADDRESS[address].tenant == name]
            if sum(disk.footprint(BY_ADDRESS[address].size) for address in own) > tenant.ssd.limit:
                saved = {block for block in saved if block.tenant != name}
        assert disk.recovered in (copies, None), "the SSD came back with other copies than it had"
        for block in BY_ADDRESS.values():
            ledger.unused_since[block] = min(ledger.unused_since[block], trio.current_time())
        if used_bytes <= config.ssd_bytes and index != "stale":
            lost = [
                block for block in saved - set(ledger.tiers) if not ledger.may_be_expired(block)
            ]
            assert not lost, f"{lost} did not survive a restart"

    def _watch_policy(self, settings: PolicySettings) -> Policy:
        policy = self.plugins.policy(settings)
        self._policy = WatchedPolicy(policy, settings.blocks, self._ledger, self.coldest_first)
        return self._policy

    async def _pass_a_second(self) -> None:
        self._loop.jump(1)

    async def _check(self) -> None:
        self._ledger.check()
        if self._node.is_at_rest:
            store = self._node.store
            for tier in TIER_BITS:
                victims = store.ram_victims if tier is Tier.RAM else store.ssd_victims
                leaves = self._ledger.leaves(tier)
                owned = filter(self._ledger.shares.tenant_of, leaves)
                leaves -= {b for b in owned if victims.is_parked(store.catalog.find(*b.address))}
                offered = set(self._policy.candidates[tier].values())
                assert offered == leaves, "the candidates are not the leaves"

    def _has_claim_to_room(self, block: Block) -> bool:
        """Whether no tenant's share can be in the way of a put."""
        tenants, ledger = self._node.store.tenants, self._ledger
        own, size = tenants.named_by(block.scope).ram, padded(block.size)
        if not any(tenant.ram.reserved for tenant in tenants.by_name.values()):
            return own.room >= size
        is_unpinned = not self._node.store.arena.pinned_bytes and self._node.is_at_rest
        above_ssd = {ledger.tiers.get(b.parent) for b in ledger.held_in(IN_SSD) if b.parent}
        return is_unpinned and IN_RAM not in above_ssd and own.held + size <= own.reserved

    def _check_limits(self, kept_bytes: int) -> None:
        ledger = self._ledger
        needed = {above for block in ledger.held_in(IN_RAM) for above in block.lineage()}
        for name, tenant in self._node.store.tenants.by_name.items():
            is_under = tenant.ram.held <= max(tenant.ram.limit, kept_bytes)
            assert is_under, f"a tick ended with {name} over its limit in RAM"
            free = ledger.shares.blocks_of(tenant, IN_SSD) - needed
            is_under = tenant.ssd.held <= tenant.ssd.limit or not free
            assert is_under, f"a tick ended with {name} over its limit on the SSD"

    def _check_shares(
        self, first: Block, departures: list[Departure], reserved: set[Block], room: float
    ) -> None:
        """After a reservation for a put, given `reserved_in_ram` and its tenant's room before."""
        ledger, shares = self._ledger, self._ledger.shares
        tenant = self._node.store.tenants.named_by(first.scope)
        assert tenant.ram.room >= min(0, room), "a put took its tenant over its limit"
        for gone in departures:
            if gone.tier == IN_RAM and gone.block.tenant != first.tenant:
                assert gone.block not in reserved, f"a put took {gone.block}, which was reserved"
            if gone.cause in (Loss.RAM_FULL, Loss.SSD_TOO_SLOW) and not gone.was_guest:
                guests = shares.evictable_guests(ledger.in_use)
                assert not guests, f"a put dropped {gone.block}, and kept the guests {guests}"

    def _check_room_was_used(self, reservation: _Reservation) -> None:
        """What is left over is less than the largest victim, with the blocks that needed it."""
        assert reservation.holds, "a put dropped blocks, and took no room"
        gone = [each for each in self._ledger.departures if each.tier == IN_RAM]
        sizes = [padded(each.block.size) for each in gone]
        is_dependant = [each.cause in (None, Loss.BROKEN_CHAIN) for each in gone]
        allowed = max(sizes) + sum(compress(sizes, is_dependant))
        if len(reservation.run) == 1:  # The first slots of a longer one may split the room.
            store = self._node.store
            room = store.tenants.named_by(reservation.put.scope).ram.room
            assert min(store.arena.free_bytes, room) < allowed, "a put dropped more than it took"

    def _is_quick(self) -> bool:
        return self._disk.is_healthy and self._node.is_at_rest and not self._node.is_ssd_away

    def _pick(self, tiers: int, pick: int) -> Block | None:
        held = sorted(self._ledger.held_in(tiers), key=lambda block: block.address)
        return held[pick % len(held)] if held else None

    def _largest_unpinned(self, also: Iterable[Block] = ()) -> int:
        arena, catalog = self._node.store.arena, self._node.store.catalog
        fixed = {catalog.pages[catalog.find(*block.address)] for block in also}
        largest = start = 0
        for page in range(arena.capacity_bytes // PAGE_BYTES):
            if arena.is_pinned(page) or page in fixed:
                start = page * PAGE_BYTES + len(arena.view(page))
            largest = max(largest, (page + 1) * PAGE_BYTES - start)
        return largest

    def _reserve(self, run: list[Block]) -> _Reservation:
        node, ledger, first = self._node, self._ledger, run[0]
        put = Put(
            first.scope,
            [block.address.digest for block in run],
            [block.size for block in run],
            node.tiers.stamp(),
            layers=LAYERS,
            parent=first.parent.address.digest if first.parent else None,
        )
        ledger.note_possible_use(run, trio.current_time())
        ledger.in_use = set(run[-1].lineage())
        reserved = {b for b in ledger.shares.reserved_in_ram() if not ledger.orphan_above(b)}
        room = node.store.tenants.named_by(first.scope).ram.room
        earlier = len(ledger.departures)
        slots = node.tiers.admission.reserve(put, trio.current_time())
        self._check_shares(first, ledger.departures[earlier:], reserved, room)
        clears = ledger.clears[first.scope.model]
        holds = [
            Hold(block, slot, clears, is_reservation=True)
            for block, slot in zip(run, slots, strict=False)
            if slot != HELD
        ]
        for hold in holds:
            node.store.arena.view(hold.slot)[: hold.block.size] = ledger.payload(hold.block)
        ledger.holds += holds
        return _Reservation(put, run, slots, holds, clears)

    def _forget(self, reservation: _Reservation) -> None:
        for hold in reservation.holds:
            self._ledger.holds.remove(hold)

    def _commit(self, reservation: _Reservation) -> int:
        ledger, run, now = self._ledger, reservation.run, trio.current_time()
        self._forget(reservation)
        sums = [checksum(block.payload(reservation.clears)) for block in run]
        ledger.note_possible_use(run, now)
        stored = self._node.tiers.admission.commit(reservation.put, reservation.slots, sums, now)
        assert all(block in ledger.tiers for block in run[:stored]), "a put claimed too many blocks"
        ledger.note_use(run[:stored], now)
        return stored

    async def _read(self, run: list[Block], keep_pin: bool) -> None:
        store, reader, ledger = self._node.store, self._node.tiers.reader, self._ledger
        was_free = self._is_quick() and not ledger.holds
        deadline = trio.current_time() + _PATIENCE_SECONDS
        ledger.note_possible_use(run, math.inf)
        ledger.in_use = set(run[-1].lineage())
        pins = await reader.pin([block.address for block in run], deadline=deadline)
        now = trio.current_time()
        assert now <= deadline + 0.001, "a read outlasted its deadline"
        hits = [(block, pin) for block, pin in zip(run, pins, strict=False) if pin]
        for block, pin in hits:
            found = bytes(store.arena.view(pin.slot)[: pin.size])
            assert found == ledger.payload(block), f"a read gave the wrong bytes for {block}"
        if pins[-1] is None and (missed := run[len(pins) - 1]) in ledger.tiers:
            assert not was_free, f"a read missed {missed}, which is stored"
        store.record_use(Use.GET, [pin.block for _, pin in hits], len(run) - len(hits), now)
        ledger.note_use([block for block, _ in hits], now)
        ledger.note_possible_use(run, now)
        if keep_pin and hits:
            block, pin = hits.pop()
            ledger.holds.append(Hold(block, pin.slot, ledger.clears[block.scope.model]))
        reader.unpin([pin for _, pin in hits])
