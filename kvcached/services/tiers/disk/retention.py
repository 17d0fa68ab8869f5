"""`retain` and `release`: keeping a prefix on the SSD for a stated time."""

import logging
from collections.abc import Callable, Iterable, Sequence

import trio

from kvcached.address import Address
from kvcached.core.retained import Retained, Term
from kvcached.core.store import Store
from kvcached.errors import FlushError, RetentionFull, StartupError
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.disk.drives import Drive, Drives
from kvcached.services.tiers.disk.flush import Flusher, Snapshot
from kvcached.services.tiers.disk.retention_log import load_promises
from kvcached.stats import Stats
from kvcached.wire.retention import Promise, pack_promise

logger = logging.getLogger(__name__)

_BATCH = 128


class Retention:
    """Calls take turns, so that one that fails can undo its work without undoing another's."""

    def __init__(
        self,
        store: Store,
        drives: Drives,
        flusher: Flusher,
        cap_bytes: int,
        wall_ns: Callable[[], int],
    ) -> None:
        self._store = store
        self._drives = drives
        self._flusher = flusher
        self._logs = {drive: drive.retention_log for drive in drives if drive.retention_log}
        """Each drive has a copy, so that losing one loses no other's promises."""
        self._cap_bytes = min(cap_bytes, store.limits.ssd_bytes)
        self._wall_ns = wall_ns
        self._retained = Retained(store)
        self._turn = trio.StrictFIFOLock()
        self._terms_changed = Pulse()
        self._awaited: dict[Address, Promise] = {}
        """Those of blocks that are yet to be listed, or whose drive is out of service."""
        store.ssd_listeners.append(self._notice_change)

    def load(self) -> None:
        """Protect retained blocks as start-up finds them, before it holds any to a limit."""
        logs, limits = list(self._logs.values()), self._store.limits
        promises = self._awaited = load_promises(logs, self._wall_ns())
        promised_bytes = sum(promise.footprint for promise in promises.values())
        if promised_bytes > limits.ssd_bytes or (promises and len(promises) >= limits.ssd_blocks):
            paths = " and ".join(str(log.path) for log in logs)
            raise StartupError(
                f"{promised_bytes} bytes are retained, which leaves no room in kv.ssd_gib: raise "
                f"it, or remove {paths} to let them be evicted"
            )

    def forget_unfound(self) -> None:
        """Every drive has been listed, and none has any block set aside."""
        self._awaited = {}

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            await self._expire()
            with trio.move_on_at(self._retained.next_end):
                await self._terms_changed.wait()

    async def retain(self, addresses: Sequence[Address], seconds: float, stall: float) -> int:
        """Keep the leading blocks that this node holds, and return how many. All or none.

        Raises `RetentionFull`, or `FlushError` if the SSD fails or stalls for `stall` seconds.
        """
        await self._flusher.await_service(len(addresses), stall)
        await self._expire()
        await self._check_room(addresses)
        async with self._turn:
            undo: dict[Address, Term] = {}
            try:
                count, snapshot = await self._take(addresses, seconds, undo)
                if count:
                    await self._flusher.save(snapshot, stall)
                    await self._record(addresses[:count])
            except BaseException:
                self._undo(undo)
                raise
            finally:
                self._terms_changed.fire()
        return count

    async def release(self, addresses: Sequence[Address]) -> int:
        """End the longest retained prefix of `addresses`. Returns how many blocks that frees."""
        catalog, retained = self._store.catalog, self._retained
        await self._drives.listed()
        async with self._turn:
            self._require_service("nothing was released")
            freed = below = 0
            has_ended, changed = False, []
            for position, address in enumerate(reversed(addresses), 1):
                block = catalog.find(*address)
                if block in retained:
                    now, before = trio.current_time(), retained.term(block)
                    has_ended = has_ended and catalog.parents[below] == block
                    if not has_ended and before.own_until > now:
                        retained.set(block, Term(before.until), now)
                        has_ended = True
                    until = min(before.until, retained.needed_until(block))
                    retained.set(block, retained.term(block)._replace(until=until), now)
                    freed += block not in retained
                    if retained.term(block) != before:
                        changed.append(address)
                below = block
                if position % _BATCH == 0:
                    await trio.lowlevel.checkpoint()
            self._terms_changed.fire()
            if changed:
                await self._record_quietly(changed)
        return freed

    async def rewrite_log(self) -> None:
        """Take lost and cleared blocks out of the log, where they would count against the SSD."""
        async with self._turn:
            if self._drives.writable and any(log.is_in_use for log in self._logs.values()):
                await self._record_quietly(None)

    def __contains__(self, block: int) -> bool:
        return block in self._retained

    @property
    def free_bytes(self) -> int:
        return max(0, self._cap_bytes - self._retained.bytes)

    def prefix_end(self, block: int) -> float:
        """Until when the prefix that ends in this block is retained, or 0."""
        return self._retained.term(block).own_until

    def set_aside(self, block: int) -> None:
        if block in self._retained:
            self._awaited[self._store.catalog.address(block)] = self._promise(block)

    def forget(self, address: Address) -> None:
        """A block that was set aside will not come back."""
        self._awaited.pop(address, None)

    @property
    def held_bytes(self) -> int:
        return self._retained.bytes

    def report(self, stats: Stats) -> None:
        stats.retained_bytes, stats.retain_cap_bytes = self._retained.bytes, self._cap_bytes

    def _notice_change(self, run: Sequence[int], has_arrived: bool) -> None:
        catalog, marks = self._store.catalog, self._store.marks
        for block in run if self._awaited and has_arrived else ():
            promise = self._awaited.pop(catalog.address(block), None)
            # A block that was put again meanwhile takes the promise over, unless it was cleared.
            if promise and not marks.refuses(catalog.scope(block), promise.first_put_ns):
                now, wall_ns = trio.current_time(), self._wall_ns()
                ends = promise.until_ns, promise.own_until_ns
                term = Term(*(now + (ns - wall_ns) / 1e9 if ns else 0.0 for ns in ends))
                self._retained.set(block, Term(*map(max, term, self._retained.term(block))), now)
                self._terms_changed.fire()

    async def _expire(self) -> None:
        while self._retained.expire(trio.current_time(), _BATCH):
            await trio.lowlevel.checkpoint()

    async def _check_room(self, addresses: Sequence[Address]) -> None:
        new: dict[int, int] = {}
        for position, address in enumerate(addresses, 1):
            if not (block := self._store.catalog.find(*address)):
                break
            if block not in self._retained:
                new[block] = self._retained.footprint(block)
            if position % _BATCH == 0:
                await trio.lowlevel.checkpoint()
        self._require(sum(new.values()))

    def _require(self, size: int) -> None:
        if size and self._retained.bytes + size > self._cap_bytes:
            raise RetentionFull(
                f"{size} more bytes do not fit beside the {self._retained.bytes} retained, under "
                f"a cap of {self._cap_bytes}: release a prefix, or raise kv.retain_gib"
            )

    async def _take(
        self, addresses: Sequence[Address], seconds: float, undo: dict[Address, Term]
    ) -> tuple[int, Snapshot]:
        store, catalog, retained = self._store, self._store.catalog, self._retained
        snapshot, until, last = Snapshot(store), trio.current_time() + seconds, 0

        def end_prefix() -> None:
            if last in retained:
                term = retained.term(last)
                own_until = max(term.own_until, until)
                retained.set(last, Term(term.until, own_until), trio.current_time())

        for position, address in enumerate(addresses, 1):
            if not (block := catalog.find(*address)):
                break
            if catalog.parents[block] != last:
                end_prefix()
            self._require(0 if block in retained else retained.footprint(block))
            now, term = trio.current_time(), retained.term(block)
            undo.setdefault(address, term)
            store.recency.touch([block], now)
            retained.set(block, Term(max(term.until, until), term.own_until), now)
            snapshot.add(last := block)
            if position % _BATCH == 0:
                await trio.lowlevel.checkpoint()
        end_prefix()
        return len(snapshot), snapshot

    def _undo(self, terms: dict[Address, Term]) -> None:
        for address, term in terms.items():
            if promise := self._awaited.get(address):
                self._awaited[address] = Promise(*promise[:3], *self._wall_ends(term))
            elif (block := self._store.catalog.find(*address)) in self._retained:
                self._retained.set(block, term, trio.current_time())

    async def _record_quietly(self, addresses: Sequence[Address] | None) -> None:
        try:
            await self._record(addresses)
        except FlushError as error:
            logger.warning("%s; after a restart, released blocks may be retained again", error)

    async def _record(self, addresses: Sequence[Address] | None) -> None:
        """Make the present terms of `addresses`, or of all blocks, durable."""
        catalog, retained = self._store.catalog, self._retained
        logs = [self._logs[drive] for drive in self._drives.readable if drive in self._logs]
        count = len(retained) + len(self._awaited)
        is_whole = addresses is None or any(log.needs_rewrite(count) for log in logs)
        blocks: Iterable[int] = range(1, catalog.end)
        if addresses is not None and not is_whole:
            blocks = (catalog.find(*address) for address in addresses)
        # A block may be set aside or come back meanwhile. Its last record counts.
        awaited = dict(self._awaited) if is_whole else {}
        records = []
        for count, block in enumerate(blocks, 1):
            if block in retained or (block and not is_whole):
                records.append(pack_promise(self._promise(block)))
            if count % (4 * _BATCH) == 0:
                await trio.lowlevel.checkpoint()
        if is_whole:
            records[:0] = map(pack_promise, (awaited | self._awaited).values())
        self._require_service("cannot write the retention log")
        await self._write_logs(records, is_whole)

    async def _write_logs(self, records: list[bytes], is_whole: bool) -> None:
        """Any one copy will do, because start-up takes the longest term that any has."""
        written: list[Drive] = []
        errors: list[OSError] = []

        async def write(drive: Drive) -> None:
            log = self._logs[drive]
            if is_whole or log.can_append:
                try:
                    await (log.rewrite if is_whole else log.append)(records)
                    written.append(drive)
                except OSError as error:
                    errors.append(error)

        await self._drives.on_each(write)
        if not written:
            cause = errors[0] if errors and self._drives.readable else self._drives.complaint
            raise FlushError(f"cannot write the retention log: {cause}", len(records))
        for error in errors:
            logger.warning("cannot write one copy of the retention log: %s", error)

    def _require_service(self, outcome: str) -> None:
        if not self._drives.writable:
            raise FlushError(f"{outcome}: {self._drives.complaint}")

    def _promise(self, block: int) -> Promise:
        catalog, footprint = self._store.catalog, self._retained.footprint(block)
        ends = self._wall_ends(self._retained.term(block))
        return Promise(catalog.address(block), catalog.first_puts[block], footprint, *ends)

    def _wall_ends(self, term: Term) -> list[int]:
        now, wall_ns = trio.current_time(), self._wall_ns()
        return [wall_ns + int((end - now) * 1e9) if end else 0 for end in term]
