"""Conformance checks for the two kinds of storage."""

import mmap
import random
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from pathlib import Path

import attrs
import trio

from kvcached.abc import (
    Address,
    Lease,
    LeaseRun,
    RamStorage,
    SsdStorage,
    StorageSettings,
    StoredBlock,
)
from kvcached.block import PAGE_BYTES
from kvcached.testing._samples import blank_lease, sample_lease

_CAPACITY_BYTES = 64 << 20
_SIZES = (1, PAGE_BYTES - 1, PAGE_BYTES, PAGE_BYTES + 1, 65536, 100_003, 2 << 20)
_PATIENCE_SECONDS = 120


def check_ram_storage(
    factory: Callable[[StorageSettings], RamStorage],
    *,
    options: Mapping[str, object] | None = None,
) -> None:
    """Check a RAM plugin. `options` stands for its `[kv.plugins.NAME]` table."""
    size = 300 * PAGE_BYTES
    settings = StorageSettings(size, None, options or {})
    storage, other = factory(settings), factory(settings)
    try:
        assert isinstance(storage, RamStorage), "the factory must return a RamStorage"
        done: list[int] = []
        storage.prefault(done.append)
        other.prefault(lambda _: None)
        assert sum(done) <= size, "prefault must report each byte at most once"
        view = storage.buffer
        assert view.nbytes == size, f"the buffer has {view.nbytes} bytes, not {size}"
        assert not view.readonly, "the buffer must be writable"
        assert view.format == "B" and view.ndim == 1 and view.contiguous, "it must be flat bytes"
        pattern = random.Random(0).randbytes(size)
        view[:] = pattern
        other.buffer[:] = bytes(size)
        assert bytes(storage.buffer) == pattern, "the buffer must stay in place, and be its own"
        if storage.fd is not None:
            with mmap.mmap(storage.fd, size) as shared:
                assert shared[:] == pattern, "fd must map the buffer from offset 0"
                shared[-1] ^= 0xFF
                assert view[-1] == shared[-1], "writes through fd must show in the buffer"
        outliving = view[:1]
    except BaseException:
        storage.close()
        raise
    finally:
        other.close()
    try:
        storage.close()
        storage.close()
    except Exception as error:
        raise AssertionError("close must work twice, and while views exist") from error
    del outliving


@attrs.define
class _Trial:
    """One folder, which a storage is opened on again and again."""

    factory: Callable[[StorageSettings], SsdStorage]
    settings: StorageSettings
    recovered: list[StoredBlock] = attrs.field(factory=list)

    def open(self, known: Sequence[StoredBlock] = ()) -> AbstractAsyncContextManager[SsdStorage]:
        storage = self.factory(self.settings)
        assert isinstance(storage, SsdStorage), "the factory must return an SsdStorage"
        self.recovered = list(storage.recover(iter(known)))
        return in_service(storage)


@asynccontextmanager
async def in_service(storage: SsdStorage) -> AsyncIterator[SsdStorage]:
    """Run a recovered storage, then close it. The body's error comes out bare, not in a group."""
    failure = None
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(storage.run)
            try:
                yield storage
            except Exception as error:
                failure = error
            nursery.cancel_scope.cancel()
    finally:
        storage.close()
    storage.close()
    if failure:
        raise failure


async def check_ssd_storage(
    factory: Callable[[StorageSettings], SsdStorage],
    *,
    options: Mapping[str, object] | None = None,
) -> None:
    """Check an SSD plugin, in temporary folders. Opened twice on one, it must find its blocks."""
    for check in (
        _round_trips,
        _moves_runs,
        _copies_are_apart,
        _calls_overlap,
        _recovers,
        _lists,
        _survives_cancelling,
    ):
        with tempfile.TemporaryDirectory() as folder:
            settings = StorageSettings(_CAPACITY_BYTES, Path(folder), options or {})
            with trio.move_on_after(_PATIENCE_SECONDS) as patience:
                await check(_Trial(factory, settings))
            assert not patience.cancelled_caught, f"no answer in {_PATIENCE_SECONDS} s"


async def _write(storage: SsdStorage, leases: Sequence[Lease]) -> list[int]:
    before = [bytes(lease.data) for lease in leases]
    locations = await storage.write(leases)
    assert len(locations) == len(leases), "write must answer for each lease"
    assert [bytes(lease.data) for lease in leases] == before, "write must not change a lease"
    stored = [at for at in locations if at is not None and 0 <= at < 2**63]
    assert len(stored) == len(leases), f"write failed or gave a bad location: {locations}"
    return stored


async def _held(
    storage: SsdStorage, leases: Sequence[Lease], locations: Sequence[int], skew_bytes: int = 0
) -> list[bool]:
    targets = [blank_lease(lease.meta, skew_bytes=skew_bytes) for lease in leases]
    found = await storage.read(list(zip(targets, locations, strict=True)))
    assert len(found) == len(leases), "read must answer for each lease"
    for hit, target, lease in zip(found, targets, leases, strict=True):
        assert not hit or bytes(target.data) == bytes(lease.data), "read gave the wrong bytes"
    return found


async def _round_trips(trial: _Trial) -> None:
    async with trial.open() as storage:
        assert not trial.recovered, "an empty folder holds no blocks"
        assert await storage.write([]) == [] and await storage.read([]) == [], (
            "batches may be empty"
        )
        await storage.delete([])
        assert all(storage.footprint(size) >= size for size in _SIZES), "footprint is too small"
        for skew in (0, 8):  # a RAM plugin's buffer need not be aligned
            leases = [sample_lease(size + skew, size, skew_bytes=skew) for size in _SIZES]
            locations = await _write(storage, leases)
            assert all(await _held(storage, leases, locations, skew)), "a written block is missing"
        stranger = sample_lease(0, _SIZES[0])
        found = await _held(storage, [stranger, leases[0]], [locations[0]] * 2)
        assert found == [False, True], "read must miss for a block that was never written"

        lent = sample_lease(1, 65536)
        reused = await _write(storage, [lent])
        lent.data[:] = bytes(65536)
        assert await _held(storage, [sample_lease(1, 65536)], reused) == [True], "lease was kept"


async def _moves_runs(trial: _Trial) -> None:
    leases = [sample_lease(n, size) for n, size in enumerate(_SIZES)]
    targets = [blank_lease(lease.meta) for lease in (*leases, sample_lease(99, 1))]
    async with trial.open() as storage:
        locations = [at for at in await storage.write_run(LeaseRun.of(leases)) if at is not None]
        assert len(locations) == len(leases), "write_run failed"
        assert all(await _held(storage, leases, locations)), "write_run must do as write does"
        sums = await storage.read_run(LeaseRun.of(targets), [*locations, locations[0]])
    assert sums == [*(lease.meta.checksum for lease in leases), None], (
        "read_run must give the checksum of each block, and None for one that was never written"
    )
    assert all(bytes(t.data) == bytes(s.data) for t, s in zip(targets, leases, strict=False)), (
        "read_run gave the wrong bytes"
    )


async def _copies_are_apart(trial: _Trial) -> None:
    digest = bytes(range(32))
    addresses = [Address(digest), Address(digest, 4), Address(digest[:-1] + b"!")]
    leases = [sample_lease(n, 5000, address=address) for n, address in enumerate(addresses)]
    async with trial.open() as storage:
        old = await _write(storage, leases)
        new = await _write(storage, leases[:1])
        assert new[0] != old[0], "two copies of one address need different locations"
        for _ in range(2):
            await storage.delete([(addresses[0], old[0])])
            found = await _held(storage, [*leases, leases[0]], old + new)
            assert found == [False, True, True, True], "delete must remove that copy and no other"


async def _calls_overlap(trial: _Trial) -> None:
    async def churn(storage: SsdStorage, seed: int) -> None:
        leases = [sample_lease(100 * seed + n, 1000 + 700 * n) for n in range(24)]
        locations = await _write(storage, leases)
        await storage.delete([(leases[0].meta.address, locations[0])])
        await storage.sync()
        found = await _held(storage, leases, locations)
        assert found == [False] + [True] * 23, "overlapping calls disturbed each other"

    async with trial.open() as storage:
        try:
            async with trio.open_nursery() as nursery:
                for seed in range(8):
                    nursery.start_soon(churn, storage, seed)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


async def _recovers(trial: _Trial) -> None:
    leases = [sample_lease(n, size) for n, size in enumerate(_SIZES)]
    async with trial.open() as storage:
        locations = await _write(storage, leases)
        await storage.delete([(leases[0].meta.address, locations[0])])
        assert await storage.probe() is True, "probe must return True on a sound disk"
        await storage.sync()
    blocks = [StoredBlock(lease.meta, at, 7) for lease, at in zip(leases, locations, strict=True)]
    expected = sorted((block.meta.address, block.location) for block in blocks[1:])
    for known in ([], blocks[:4], blocks):
        async with trial.open(known) as storage:
            found = trial.recovered
            assert sorted((block.meta.address, block.location) for block in found) == expected, (
                "recover must yield each block that is here once, whatever the index knows"
            )
            assert found[: len(known[1:])] == known[1:], "known blocks come first, unchanged"
            assert {block.meta for block in found} == {block.meta for block in blocks[1:]}, (
                "recover must restore all of a block's metadata"
            )
            assert all(await _held(storage, leases[1:], locations[1:])), "recovered, but missing"
    async with trial.open() as storage:
        again = await _write(storage, leases[1:])
        assert all(new != old for new, old in zip(again, locations[1:], strict=True)), (
            "a location from before the restart was given out again"
        )


async def _lists(trial: _Trial) -> None:
    leases = [sample_lease(n, size) for n, size in enumerate(_SIZES)]
    async with trial.open() as storage:
        locations = await _write(storage, leases)
        await storage.delete([(leases[0].meta.address, locations[0])])
        await storage.sync()
    with closing(trial.factory(trial.settings)) as storage:
        if listing := storage.listing():
            addresses = [lease.meta.address for lease in leases[:3]]
            confirmed = await listing.confirm(addresses, _SIZES[:3], locations[:3])
            assert confirmed == [False, True, True], "confirm must say which copies are here"
            found = []
            while (more := await listing.find_more()) is not None:
                found += [(block.meta, block.location) for block in more]
            others = set(zip((lease.meta for lease in leases[3:]), locations[3:], strict=True))
            assert len(found) == len(others) and set(found) == others, (
                "find_more must give each copy that was not confirmed, once"
            )


async def _survives_cancelling(trial: _Trial) -> None:
    leases = [sample_lease(n, 1 << 18) for n in range(32)]
    targets = [blank_lease(lease.meta) for lease in leases]
    async with trial.open() as storage:
        locations = await _write(storage, leases)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(storage.read, list(zip(targets, locations, strict=True)))
            for _ in range(4):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        for target in targets:
            target.data[:] = bytes(target.meta.size)
        assert all(await _held(storage, leases, locations)), "a cancelled read lost a block"
        assert all(bytes(target.data) == bytes(target.meta.size) for target in targets), (
            "a cancelled read wrote to its lease after it returned"
        )
