"""What clients, time and a faulty disk can do to a node, and what each action must achieve."""

import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

import attrs
import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from kvcached.abc import Policy, PolicySettings, Tier
from kvcached.block import PAGE_BYTES, padded
from kvcached.core.states import RamState
from kvcached.core.tenancy.accounts import Quotas
from kvcached.errors import FlushError
from kvcached.stats import Loss
from kvcached.testing._machine.blocks import BY_ADDRESS, CHAIN_BLOCKS, CHAINS, MODELS, Block
from kvcached.testing._machine.calls import PATIENCE_SECONDS, Calls, Reservation
from kvcached.testing._machine.ledger import TIER_BITS, Ledger
from kvcached.testing._machine.node import Config, Node, Plugins
from kvcached.testing._machine.watched_policy import WatchedPolicy
from kvcached.wire.selector import Selector
from kvcached.wire.table import IN_RAM, IN_SSD

_TTL_SECONDS = 100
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
        self._calls = Calls(self._node, self._ledger)
        self._reservations: list[Reservation] = []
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
        self._calls.put(run)

    @rule(run=_RUNS)
    @_step
    async def reserve(self, run: list[Block]) -> None:
        self._reservations.append(self._calls.reserve(run))

    @rule(pick=_PICKS, abort=st.booleans())
    @_step
    async def end_reservation(self, pick: int, abort: bool) -> None:
        if not self._reservations:
            return
        reservation = self._reservations.pop(pick % len(self._reservations))
        if abort:
            self._calls.forget(reservation)
            self._node.tiers.admission.abort(reservation.slots)
        else:
            self._calls.commit(reservation)

    @rule(pick=_PICKS, whole_chain=st.booleans(), keep_pin=st.booleans())
    @_step
    async def read_a_stored_block(self, pick: int, whole_chain: bool, keep_pin: bool) -> None:
        if block := self._pick(IN_RAM | IN_SSD, pick):
            await self._calls.read(block.lineage()[::-1] if whole_chain else [block], keep_pin)

    @rule(run=_RUNS)
    @_step
    async def read(self, run: list[Block]) -> None:
        await self._calls.read(run, keep_pin=False)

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
        is_quick = self._calls.is_quick()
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
        must_succeed = self._calls.is_quick() and self._node.config.ssd_bytes == _AMPLE_BYTES
        try:
            await self._node.tiers.flush(PATIENCE_SECONDS)
        except FlushError as error:
            assert not must_succeed, f"flush failed: {error}"
        else:
            unsaved = [b for b in owed - ledger.held_in(IN_SSD) if not ledger.may_be_expired(b)]
            assert not unsaved, f"flush returned without {unsaved}"

    @rule(model=st.sampled_from([*MODELS, None]))
    @_step
    async def clear(self, model: str | None) -> None:
        self._ledger.clears.update([model] if model else MODELS)
        await self._node.tiers.clear(Selector(model), PATIENCE_SECONDS, "a check")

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

    def _check_limits(self, kept_bytes: int) -> None:
        ledger = self._ledger
        needed = {above for block in ledger.held_in(IN_RAM) for above in block.lineage()}
        for name, tenant in self._node.store.tenants.by_name.items():
            is_under = tenant.ram.held <= max(tenant.ram.limit, kept_bytes)
            assert is_under, f"a tick ended with {name} over its limit in RAM"
            free = ledger.shares.blocks_of(tenant, IN_SSD) - needed
            is_under = tenant.ssd.held <= tenant.ssd.limit or not free
            assert is_under, f"a tick ended with {name} over its limit on the SSD"

    def _pick(self, tiers: int, pick: int) -> Block | None:
        held = sorted(self._ledger.held_in(tiers), key=lambda block: block.address)
        return held[pick % len(held)] if held else None
