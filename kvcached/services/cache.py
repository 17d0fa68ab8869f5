"""The facade: all that a front end may ask of the cache."""

from collections.abc import Sequence

import trio

from kvcached.abc import Use
from kvcached.address import Address
from kvcached.block import padded
from kvcached.config import Config
from kvcached.core.accounting import BOUNDS_SECONDS, Usage
from kvcached.core.admission import Put
from kvcached.core.delivery import savings
from kvcached.core.store import Listener
from kvcached.errors import RetentionFull
from kvcached.services.bench_blocks import BenchBlocks
from kvcached.services.cluster_clear import ClusterClear
from kvcached.services.explain.causes import Finding
from kvcached.services.explain.records import finding_row
from kvcached.services.explain.service import Explainer
from kvcached.services.explain.totals import label
from kvcached.services.explain.unnamed import Caller
from kvcached.services.reader import Pin
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.peers.receiver import Outcome
from kvcached.services.tiers.peers.service import PeerService
from kvcached.services.tiers.pool.service import Pool
from kvcached.services.warm.ledger import Ledger
from kvcached.stats import SsdState
from kvcached.wire import local
from kvcached.wire.table import STORED

__all__ = [
    "BOUNDS_SECONDS",
    "Cache",
    "Caller",
    "Finding",
    "Outcome",
    "Pin",
    "Put",
    "Usage",
    "finding_row",
    "label",
]


class Cache:
    """One node's cache. What needs no translation is the owner's own method, bound here."""

    def __init__(
        self, config: Config, tiers: TierManager, cluster: PeerService, ledger: Ledger | None = None
    ) -> None:
        store = self._store = tiers.store
        self._tiers = tiers
        self._ledger = ledger
        self.ram_bytes = store.arena.capacity_bytes
        self.numa_nodes = store.arena.numa_nodes
        self.max_gpu_blocks = store.limits.gpu_blocks

        # Lookups, which count as no use. Front ends only read the catalog.
        self.catalog = store.catalog
        self.locate = store.locate
        self.match = tiers.reader.match
        self.refuses = store.marks.refuses
        self.caught_up = tiers.expiry.caught_up

        # Reads and puts
        self.pin = tiers.reader.pin
        self.unpin = tiers.reader.unpin
        self.prefetch = tiers.reader.prefetch
        self.publish = tiers.admission.publish
        self.stamp = tiers.stamp
        self.view = store.arena.view
        self.remove_from_gpu = store.remove_from_gpu

        # Operators' commands, and the other nodes
        self.flush = tiers.flush
        self.clear = tiers.clear
        self.cluster = cluster
        self.cluster_clear = ClusterClear(config, tiers, cluster)
        self.pool = Pool(config, tiers, cluster)
        self.bench_blocks = BenchBlocks(config.cluster.name, tiers, cluster)

        # Figures
        self.stats = tiers.stats
        self.add_reporter = tiers.reporters.append
        self.counters = store.counters
        self.usage = tiers.usage
        self.explainer = Explainer(
            config, store, self.match, cluster.directory.unsalted, tiers.stamp
        )
        self.add_reporter(self.explainer.report)

    @property
    def has_age_limit(self) -> bool:
        """If so, a lookup must first await `caught_up`."""
        return self._tiers.expiry.max_age_seconds > 0

    @property
    def gpu_blocks(self) -> int:
        return self._store.gpu_blocks

    def ssd_health(self) -> tuple[bool, str]:
        """Whether the SSD is readable or off, and its state or what is wrong with it."""
        if not (drives := self._tiers.drives):
            return True, SsdState.OFF
        return bool(drives.readable), drives.state if drives.readable else drives.complaint

    def reserve(self, put: Put, earlier: Put | None, max_bytes: int) -> list[int]:
        """Stamp a piece of a put, which continues `earlier`, and take its slots at once."""
        put.first_put_ns = self._tiers.stamp()
        if earlier:
            put.series = earlier.series
            if self.refuses(put.scope, earlier.first_put_ns):
                # A clear between two pieces covers the rest of the put.
                put.first_put_ns = earlier.first_put_ns
        now = trio.current_time()
        slots = self._tiers.admission.reserve(put, now, earlier=earlier, max_bytes=max_bytes)
        if len(slots) < len(put.digests) and not self.refuses(put.scope, put.first_put_ns):
            self.explainer.note_refusal(put.digests[len(slots)])
        return slots

    def hold_room(self, size: int, max_bytes: int, node: int | None) -> list[int]:
        """Pinned slots for puts to come. They may never, so nothing is evicted for them."""
        store = self._store
        if store.tenants.is_on:
            return []  # Nobody knows yet whose share it would be.
        count = min(max_bytes, self._tiers.evictor.slack_bytes) // padded(size)
        return store.take_free(size, count, node)

    def put_in_room(
        self, put: Put, slot: int, checksum: int, held_since_ns: int, began_at: float
    ) -> int:
        """Publish the one block that lies in a slot from `hold_room`. Returns 1 if it is held."""
        tiers = self._tiers
        put.first_put_ns = tiers.recent_clears.stamp_at(began_at, held_since_ns, tiers.stamp())
        return tiers.admission.publish_in_room(put, slot, checksum, trio.current_time())

    def record_lease(self, session: int, slots: Sequence[int]) -> Sequence[int]:
        """Note in a warm arena that a client uses pinned slots. Raises `Unavailable`."""
        return self._ledger.add_lease(session, slots) if self._ledger else ()

    def end_lease(self, slots: Sequence[int], record: Sequence[int]) -> None:
        """Unpin a client's slots. `record` is what `record_lease` returned, if it was called."""
        if self._ledger:
            self._ledger.cells.remove(record)
        self._store.arena.unpin_all(slots)

    def record_use(
        self, caller: Caller, use: Use, blocks: list[int], missing: int, layer: int, seconds: float
    ) -> bool:
        """Count a client's match or read. False if it was the benchmark's, which does not count."""
        catalog, now = self.catalog, trio.current_time()
        tiers, touches, end = catalog.tiers, catalog.touches, catalog.end
        # The report is late, so some of its blocks may be gone. 0 stands for a peer's.
        run = [block for block in blocks if block < end and tiers[block] & STORED]
        when, scope = now, catalog.scope(run[0]) if run else None
        if scope:
            if scope.model == local.BENCH_MODEL:
                return False
            # The client wrote the exact time. One that lies cannot set it in the future.
            when = touches[run[-1]] = min(now, touches[run[-1]])
        self._store.record_use(use, run, missing + blocks.count(0), now, when)
        if use == local.GET:
            self.usage.record_read(run, len(blocks), missing, seconds)
        else:
            self.usage.record_match(len(blocks), missing)
        if not (caller.is_named or layer):
            self.explainer.unnamed.count(caller, use, scope, blocks, missing, now)
        return True

    def weigh(self, addresses: Sequence[Address], tokens_per_second: float) -> list[float]:
        """The seconds that loading each leading block saves over recomputing it."""
        sources = self._tiers.reader.sources(addresses)
        return list(savings(sources, tokens_per_second, trio.current_time()))

    def add_to_gpu(self, digest: bytes, layer: int, size: int, own: set[int], now: float) -> None:
        """One more engine holds this address, unless it is among `own`, that engine's entries."""
        if (entry := self.catalog.entry_at(digest, layer)) not in own:
            own.add(entry)
            self._store.add_to_gpu(entry, size, now)

    async def retain(self, addresses: Sequence[Address], seconds: float, stall: float) -> int:
        """Keep the leading blocks on the SSD for `seconds`, and return how many."""
        if not self._tiers.retention:
            raise RetentionFull("retained blocks are kept on the SSD, and kv.ssd_gib is 0")
        return await self._tiers.retention.retain(addresses, seconds, stall)

    async def end_retention(self, addresses: Sequence[Address]) -> int:
        return await self._tiers.retention.release(addresses) if self._tiers.retention else 0

    def subscribe(self, listener: Listener) -> None:
        """Hear of every block that enters or leaves a tier, at a cost to each put."""
        self._store.listeners.append(listener)

    def unsubscribe(self, listener: Listener) -> None:
        self._store.listeners.remove(listener)
