"""A disk in memory, which fails on request."""

import errno
import itertools
import math
import os
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from typing import Self, TypeVar

import trio

from kvcached.abc import (
    Address,
    BlockMeta,
    Lease,
    LeaseRun,
    SsdStorage,
    StorageSettings,
    StoredBlock,
    checksum,
)

_Result = TypeVar("_Result")


class _Shelf(SsdStorage):
    """What a `FaultyDisk` keeps blocks on if it is given nothing else."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Address, int], tuple[BlockMeta, bytes]] = {}
        self._locations = itertools.count()

    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        others = dict(self._copies)
        for block in known:
            if others.pop((block.meta.address, block.location), None):
                yield block
        for (_, location), (meta, _) in others.items():
            yield StoredBlock(meta, location, meta.first_put_ns)

    async def write(self, leases: Sequence[Lease]) -> list[int | None]:
        locations = [next(self._locations) for _ in leases]
        for lease, location in zip(leases, locations, strict=True):
            self._copies[lease.meta.address, location] = lease.meta, bytes(lease.data)
        return list(locations)

    async def read(self, batch: Sequence[tuple[Lease, int]]) -> list[bool]:
        found = []
        for lease, location in batch:
            _, data = self._copies.get((lease.meta.address, location), (None, b""))
            found.append(len(data) == lease.meta.size)
            if found[-1]:
                lease.data[:] = data
        return found

    async def delete(self, batch: Sequence[tuple[Address, int]]) -> None:
        for key in batch:
            self._copies.pop(key, None)

    async def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


class FaultyDisk(SsdStorage):
    """An `SsdStorage` that fails on request. It keeps blocks in memory, or in `inner`.

    It is its own factory, and keeps its blocks when closed, so that it can be restarted. Each
    counter below applies to that many of the next blocks, or syncs, and counts down.
    """

    def __init__(self, inner: SsdStorage | None = None) -> None:
        self.inner = inner or _Shelf()
        self.failing_writes = 0
        """Writes that report their failure."""
        self.short_writes = 0
        """Writes that report success, but whose second half reads back as zeros."""
        self.failing_reads = 0
        self.failing_syncs = 0
        self.error: OSError | None = None
        """While it is set, every call raises it."""
        self.space_bytes = math.inf
        """Writes fail where they would take `used_bytes` past this."""
        self.bytes_per_second = math.inf
        """Reads and writes share this rate, on trio's clock."""
        self.harmed: set[Address] = set()
        """Every address with a copy that a fault has damaged, lost or failed to read."""
        self.copies: dict[tuple[Address, int], BlockMeta] = {}
        """What it holds, by address and location."""
        self.recovered: set[tuple[Address, int]] | None = None
        """The copies that `recover` found, until `close`."""
        self.calls_waiting = 0
        """Calls that a stall or the rate is holding up."""
        self.calls_inside = 0
        """Calls that `inner` is working on, which take real time whatever trio's clock says."""
        self._shortened: set[tuple[Address, int]] = set()
        self._flipped: set[tuple[Address, int]] = set()
        self._lost: set[tuple[Address, int]] = set()
        self._stall: trio.Event | None = None
        self._busy_until = -math.inf

    def __call__(self, settings: StorageSettings) -> Self:
        return self

    @property
    def used_bytes(self) -> int:
        return sum(self.footprint(meta.size) for meta in self.copies.values())

    @property
    def stalled(self) -> bool:
        return self._stall is not None

    @property
    def is_healthy(self) -> bool:
        """Whether the next calls will be served in full and at once."""
        pending = self.failing_writes, self.short_writes, self.failing_reads, self.failing_syncs
        is_limited = min(self.space_bytes, self.bytes_per_second) < math.inf
        return not (any(pending) or is_limited or self.stalled or self.error)

    def mend(self) -> None:
        """End every fault. Copies that were damaged stay so."""
        self.failing_writes = self.short_writes = self.failing_reads = self.failing_syncs = 0
        self.space_bytes = self.bytes_per_second = math.inf
        self.error = None
        self.resume()

    def stall(self) -> None:
        """Hold every call until `resume`."""
        if self._stall is None:
            self._stall = trio.Event()

    def resume(self) -> None:
        if self._stall is not None:
            self._stall.set()
            self._stall = None

    def corrupt(self, address: Address) -> None:
        """Flip a bit in the present copies of `address`. Reads of them still succeed."""
        self._flipped |= self._harm(address)

    def lose(self, address: Address) -> None:
        """Make the present copies of `address` unreadable."""
        self._lost |= self._harm(address)

    @property
    def fallbacks(self) -> Sequence[str]:
        return self.inner.fallbacks

    def footprint(self, size: int) -> int:
        return self.inner.footprint(size)

    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        self.copies, self._busy_until = {}, -math.inf
        for block in self.inner.recover(known):
            self.copies[block.meta.address, block.location] = block.meta
            yield block
        self.recovered = set(self.copies)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self.inner.run(task_status=task_status)

    async def write(self, leases: Sequence[Lease]) -> list[int | None]:
        await self._wait(sum(lease.meta.size for lease in leases))
        room, accepted = self.space_bytes - self.used_bytes, []
        for n, lease in enumerate(leases):
            if self.failing_writes:
                self.failing_writes -= 1
            elif self.footprint(lease.meta.size) <= room:
                room -= self.footprint(lease.meta.size)
                accepted.append(n)
        written = await self._count(self.inner.write([leases[n] for n in accepted]))
        locations = dict(zip(accepted, written, strict=True))
        for n, location in locations.items():
            if location is not None:
                self._note_copy(leases[n].meta, location)
        return [locations.get(n) for n in range(len(leases))]

    async def read(self, batch: Sequence[tuple[Lease, int]]) -> list[bool]:
        await self._wait(sum(lease.meta.size for lease, _ in batch))
        found = list(await self._count(self.inner.read(batch)))
        for n, (lease, location) in enumerate(batch):
            key, half = (lease.meta.address, location), lease.meta.size // 2
            if key in self._shortened:
                lease.data[half:] = bytes(lease.meta.size - half)
            if key in self._flipped:
                lease.data[half] ^= 1
            if key in self._lost:
                found[n] = False
            elif self.failing_reads:
                self.failing_reads -= 1
                self.harmed.add(lease.meta.address)
                found[n] = False
        return found

    async def read_run(self, run: LeaseRun, locations: Sequence[int]) -> list[int | None]:
        """With no thread, which would not keep to a mock clock."""
        leases = run.leases()
        found = zip(leases, await self.read(list(zip(leases, locations, strict=True))), strict=True)
        return [checksum(lease.data) if is_found else None for lease, is_found in found]

    async def delete(self, batch: Sequence[tuple[Address, int]]) -> None:
        await self._wait(0)
        # First, because a location may be given out again the moment that `inner` is done.
        for key in batch:
            self.copies.pop(key, None)
        await self._count(self.inner.delete(batch))

    async def sync(self) -> None:
        await self._wait(0)
        if self.failing_syncs:
            self.failing_syncs -= 1
            raise OSError(errno.EIO, "injected fault")
        await self._count(self.inner.sync())

    async def probe(self) -> bool:
        await self._wait(0)
        if self.used_bytes + self.footprint(1) > self.space_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return await self._count(self.inner.probe())

    def close(self) -> None:
        self.recovered = None
        self.inner.close()

    def _harm(self, address: Address) -> set[tuple[Address, int]]:
        keys = {key for key in self.copies if key[0] == address}
        if keys:
            self.harmed.add(address)
        return keys

    def _note_copy(self, meta: BlockMeta, location: int) -> None:
        key = meta.address, location
        self.copies[key] = meta
        for damaged in (self._shortened, self._flipped, self._lost):
            damaged.discard(key)
        if self.short_writes:
            self.short_writes -= 1
            self._shortened.add(key)
            self.harmed.add(meta.address)

    async def _count(self, call: Awaitable[_Result]) -> _Result:
        self.calls_inside += 1
        try:
            return await call
        finally:
            self.calls_inside -= 1

    async def _wait(self, size: int) -> None:
        self.calls_waiting += 1
        try:
            await trio.lowlevel.checkpoint()
            while self._stall is not None:
                await self._stall.wait()
            if self.bytes_per_second < math.inf:
                start = max(self._busy_until, trio.current_time())
                self._busy_until = start + size / self.bytes_per_second
                await trio.sleep_until(self._busy_until)
            if self.error:
                raise self.error.with_traceback(None)
        finally:
            self.calls_waiting -= 1
