import os
import resource
import shutil
import struct
import sys

import pytest
import trio

from kvcached import accel
from kvcached.abc import Address, LeaseRun, StartupError, StorageSettings, StoredBlock, checksum
from kvcached.backends.ssd import BlockFiles, engine, held, ring_lock, uring
from kvcached.libc import libc
from kvcached.services.runtime.process import own_folders
from kvcached.testing import check_ssd_storage
from kvcached.testing._check_storage import in_service
from kvcached.testing._samples import blank_lease, sample_lease
from kvcached.wire.kvb import pack_header
from tests.disk.faults import beside, flip_bit, mounted, stalled


@pytest.fixture(params=["io_uring", "threads"])
def options(request):
    if request.param == "io_uring":
        if not accel.ENABLED:
            pytest.skip("io_uring needs the native extension")
        try:
            uring.try_ring()
        except OSError as error:
            pytest.skip(f"this machine refuses io_uring: {error}")
    return {"io_uring": request.param == "io_uring"}


def opened(path, options=None):
    return in_service(BlockFiles(StorageSettings(1 << 30, path, options or {})))


def recovered(path, known=()):
    files = BlockFiles(StorageSettings(1 << 30, path))
    try:
        return list(files.recover(known))
    finally:
        files.close()


def file_of(path, lease):
    return path / f"{lease.meta.address.digest.hex()[:16]}-{lease.meta.address.layer}.kvb"


async def reads_back(files, lease, location=0):
    target = blank_lease(lease.meta)
    [hit] = await files.read([(target, location)])
    assert not hit or bytes(target.data) == bytes(lease.data)
    return hit


@pytest.mark.parametrize("direct_io", [True, False])
async def test_conforms(options, direct_io):
    await check_ssd_storage(BlockFiles, options={**options, "direct_io": direct_io})


@pytest.mark.parametrize("pages", [1, 512])
async def test_a_file_is_a_header_page_and_the_padded_block(tmp_path, options, pages):
    lease = sample_lease(1, size := pages * 4096 + 904)
    async with opened(tmp_path, options) as files:
        assert await files.write([lease]) == [0]
        assert ("threads" in files.fallbacks) is not options["io_uring"]
        assert list(tmp_path.iterdir()) == [file_of(tmp_path, lease)]
        content = file_of(tmp_path, lease).read_bytes()
        assert len(content) == files.footprint(size) == (pages + 2) * 4096
        assert content[4096:][:size] == lease.data
    assert [block.meta for block in recovered(tmp_path)] == [lease.meta]


async def test_a_run_is_checksummed_as_it_is_read(tmp_path, options):
    leases = [sample_lease(n, size) for n, size in enumerate([1, 4097, 3 << 20] * 8)]
    async with opened(tmp_path, options) as files:
        locations = await files.write_run(LeaseRun.of(leases))
        for lease in leases:  # Whichever engine wrote it, the header is the documented one.
            assert file_of(tmp_path, lease).read_bytes()[:4096] == pack_header(lease.meta)
        flip_bit(file_of(tmp_path, leases[2]), 2 << 20)
        targets = [blank_lease(lease.meta) for lease in leases]
        sums = await files.read_run(LeaseRun.of(targets), locations)
    assert sums == [checksum(target.data) for target in targets]
    assert [n for n, lease in enumerate(leases) if sums[n] != lease.meta.checksum] == [2]


async def test_large_writes_that_find_their_name_taken_free_their_slots(tmp_path, options):
    leases = [sample_lease(1, 2 << 20)] * (2 * engine.MAX_WRITES)
    async with opened(tmp_path, options) as files:
        locations = await files.write(leases)
        assert len(set(locations) - {None}) == len(leases)
        assert all([await reads_back(files, leases[0], at) for at in locations])


async def test_direct_io_bypasses_the_page_cache(tmp_path, options):
    async with opened(tmp_path, options) as files:
        if "buffered" in files.fallbacks:
            pytest.skip("the temporary folder refuses O_DIRECT")
        lease = sample_lease(1, 1 << 20)
        await files.write([lease])
        assert await reads_back(files, lease)
    with open(file_of(tmp_path, lease), "rb") as file, pytest.raises(OSError):
        os.preadv(file.fileno(), [bytearray(4096)], 1 << 19, os.RWF_NOWAIT)


async def test_digests_that_start_alike_get_suffixes(tmp_path, options):
    leases = [sample_lease(n, 100, address=Address(n.to_bytes(32, "big"))) for n in range(300)]
    async with opened(tmp_path, options) as files:
        locations = await files.write(leases)
        assert len(set(locations)) == 300 and 0 in locations
        assert (tmp_path / f"{'0' * 16}-0.{max(locations)}.kvb").exists()
        assert not await reads_back(files, leases[0], locations[1])
    assert {(block.meta, block.location) for block in recovered(tmp_path)} == {
        (lease.meta, location) for lease, location in zip(leases, locations, strict=True)
    }


async def test_the_late_delete_of_a_vanished_file_spares_the_new_copy(tmp_path, options):
    lease = sample_lease(1, 100)
    async with opened(tmp_path, options) as files:
        [old] = await files.write([lease])
        file_of(tmp_path, lease).unlink()
        assert not await reads_back(files, lease, old)
        [new] = await files.write([lease])
        await files.delete([(lease.meta.address, old)])
        assert await reads_back(files, lease, new)


@pytest.mark.parametrize(
    "damage", [lambda path: flip_bit(path, 30), lambda path: os.truncate(path, 8192)]
)
async def test_a_damaged_file_is_a_miss(tmp_path, options, damage, caplog):
    lease = sample_lease(1, 20000)
    async with opened(tmp_path, options) as files:
        await files.write([lease])
        damage(file_of(tmp_path, lease))
        assert not await reads_back(files, lease)
        assert not await reads_back(files, lease)
    assert caplog.text.count("cannot read") == 1


async def test_a_short_write_fails_and_leaves_nothing(tmp_path, options):
    small, large = sample_lease(1, 100), sample_lease(2, 32 << 20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with opened(tmp_path, options) as files:
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, limits[1]))
        try:
            assert await files.write([large, small]) == [None, 0]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [file_of(tmp_path, small)]


async def test_a_full_disk_fails_writes_until_there_is_room(tmp_path, options, caplog):
    leases = [sample_lease(n, 300_000) for n in range(6)]
    with mounted(tmp_path, "tmpfs", "size=1m") as path:
        async with opened(path, options) as files:
            assert [await files.write([lease]) for lease in leases] == [[0]] * 3 + [[None]] * 3
            assert len(os.listdir(path)) == 3 and "No space left" in caplog.text
        with pytest.raises(OSError, match="No space"):
            (path / "filler").write_bytes(bytes(1 << 20))
        async with opened(path, options) as files:  # a start on a disk with no byte free
            assert await reads_back(files, leases[0])
            await files.delete([(leases[0].meta.address, 0)])
            assert await files.write(leases[-1:]) == [0]


async def test_a_removed_folder_is_made_again_and_locked(tmp_path, options):
    old, new = sample_lease(1, 100), sample_lease(2, 100)
    async with opened(tmp_path, options) as files:
        await files.write([old])
        shutil.rmtree(tmp_path)
        assert not await reads_back(files, old)
        with pytest.raises(OSError):
            await files.sync()
        assert await files.write([new]) == [None]
        assert [await files.probe(), await files.probe()] == [False, True]
        with pytest.raises(StartupError, match="another daemon"), own_folders({"": tmp_path}):
            pass
        [location] = await files.write([new])
        await files.sync()
        assert await reads_back(files, new, location)


async def test_stalled_reads_hold_up_nothing_else(tmp_path, options):
    slow, quick, late = sample_lease(0, 1 << 20), sample_lease(1, 5000), sample_lease(2, 5000)
    async with opened(tmp_path, options) as files, trio.open_nursery() as nursery:
        await files.write([slow, quick])
        with stalled(file_of(tmp_path, slow)) as is_waiting, trio.fail_after(30):
            for _ in range(12):
                nursery.start_soon(reads_back, files, slow)
            while not is_waiting():
                await trio.sleep(0.001)
            assert await reads_back(files, quick)
            assert await files.write([late]) == [0]
            await files.delete([(late.meta.address, 0)])
            assert len(nursery.child_tasks) == 12


@pytest.mark.parametrize("options", ["io_uring"], indirect=True)
async def test_cancelling_interrupts_stalled_reads_and_frees_their_slots(tmp_path, options):
    lease = sample_lease(1, 5000)
    async with opened(tmp_path, options) as files:
        await files.write([lease])
        batch = [(blank_lease(lease.meta), 0) for _ in range(2 * engine.MAX_READS)]
        with stalled(file_of(tmp_path, lease)) as is_waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(files.read, batch)
                while not is_waiting():
                    await trio.sleep(0.001)
                nursery.cancel_scope.cancel()
            assert is_waiting(), "the call ended only because the stall did"
        assert all(await files.read(batch))


@pytest.mark.parametrize("options", ["io_uring"], indirect=True)
def test_a_ring_that_outlives_its_daemon_keeps_the_next_one_out(tmp_path, options, monkeypatch):
    monkeypatch.setattr(ring_lock, "_WAIT_SECONDS", 0.05)
    folder_fd = os.open(tmp_path, os.O_RDONLY)
    lock = ring_lock.take(folder_fd)
    lingering = accel.native.FileRing(-1, lock, (1, 1, 1))
    os.close(lock)
    os.close(folder_fd)
    with pytest.raises(StartupError, match="the last daemon's reads and writes"):
        recovered(tmp_path)
    lingering.close()
    monkeypatch.undo()
    assert recovered(tmp_path) == []


async def test_a_file_that_could_not_be_removed_goes_at_a_later_probe(tmp_path, options):
    lease = sample_lease(1, 100)
    with mounted(tmp_path, "tmpfs") as path:
        async with opened(path, options) as files:
            await files.write([lease])
            beside(path, "mount", "-o", "remount,ro")
            for call in (files.delete([(lease.meta.address, 0)]), files.probe()):
                with pytest.raises(OSError, match="Read-only"):
                    await call
            beside(path, "mount", "-o", "remount,rw")
            assert await files.probe() and not os.listdir(path)


async def test_nothing_is_leaked(tmp_path, options):
    lease = sample_lease(1, 100)
    descriptors = set(os.listdir("/proc/self/fd"))
    references = sys.getrefcount(lease.pages)
    async with opened(tmp_path, options) as files:
        await files.write([lease])
        assert all(await files.read([(lease, 0)] * 2000))
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    still = sys.getrefcount(lease.pages)
    assert still < references + 100


@pytest.mark.parametrize(("count", "synced"), [(3, 4), (300, 1)])
async def test_sync_covers_each_new_file_or_the_file_system(tmp_path, monkeypatch, count, synced):
    calls, whole = [], []
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(os.readlink(f"/proc/self/fd/{fd}")))
    monkeypatch.setattr(libc, "syncfs", whole.append)
    async with opened(tmp_path) as files:
        await files.sync()
        assert whole.pop(), "what the last daemon wrote may never have been synced"
        await files.write([sample_lease(n, 100) for n in range(count)])
        await files.sync()
    assert len(set(calls)) == synced and calls[-1] == str(tmp_path)
    assert len(whole) == (count == 300)


async def test_a_file_system_without_direct_io_is_a_visible_fallback(tmp_path, options, caplog):
    lease = sample_lease(1, 4097)
    with mounted(tmp_path, "ramfs") as path:
        async with opened(path, options) as files:
            assert "buffered" in files.fallbacks and "refuses O_DIRECT" in caplog.text
            assert await files.write([lease]) == [0] and await reads_back(files, lease)


async def test_direct_io_refused_after_the_start(tmp_path, options, monkeypatch):
    monkeypatch.setattr(held.HeldFolder, "takes_direct_io", lambda _: True)
    lease = sample_lease(1, 4097)
    with mounted(tmp_path, "ramfs") as path:
        async with opened(path, options) as files:
            assert await files.write([lease]) == [0] and await reads_back(files, lease)
            assert "buffered" in files.fallbacks


async def test_an_unaligned_arena_is_a_visible_fallback(tmp_path):
    async with opened(tmp_path) as files:
        assert await files.write([sample_lease(1, 100, skew_bytes=16)]) == [0]
        assert "buffered" in files.fallbacks


@pytest.mark.parametrize("why", ["is refused (Invalid argument)", "needs the native extension"])
async def test_no_io_uring_is_a_visible_fallback(tmp_path, monkeypatch, caplog, why):
    if "native" in why:
        monkeypatch.setattr(accel, "ENABLED", False)
    elif not accel.ENABLED:
        pytest.skip("io_uring needs the native extension")
    monkeypatch.setattr(uring, "MAX_READS", 1 << 20)  # more than any kernel allows
    lease = sample_lease(1, 100)
    async with opened(tmp_path) as files:
        assert "threads" in files.fallbacks and f"io_uring {why}" in caplog.text
        assert await files.write([lease]) == [0] and await reads_back(files, lease)


@pytest.mark.parametrize("wrong", [{"uring": True}, {"direct_io": "no"}])
def test_a_wrong_option_names_the_right_ones(tmp_path, wrong):
    with pytest.raises(StartupError, match="io_uring and direct_io, each true or false"):
        BlockFiles(StorageSettings(1, tmp_path, wrong))


def test_a_read_only_folder_is_refused(tmp_path):
    with mounted(tmp_path, "tmpfs", "ro") as path, pytest.raises(StartupError, match="Read-only"):
        BlockFiles(StorageSettings(1, path))


async def test_recovery_discards_only_useless_block_files(tmp_path, caplog):
    good, cut, cut_and_known, empty, renamed = leases = [sample_lease(n, 9000) for n in range(5)]
    async with opened(tmp_path) as files:
        await files.write(leases)
    for lease, length in ((cut, 8192), (cut_and_known, 8192), (empty, 0)):
        os.truncate(file_of(tmp_path, lease), length)
    file_of(tmp_path, renamed).rename(tmp_path / "00000000000000aa-0.kvb")
    (tmp_path / "0123456789abcdef-7.kvb").write_bytes(b"Cognitora's bytes" * 1000)
    others = {tmp_path / name for name in ("notes.kvb", "marks", "0123456789abcdef-7.kvb.bak")}
    for path in others:
        path.write_text("not a block")
    others.add(pipe := tmp_path / "0123456789abcdef-8.kvb")
    os.mkfifo(pipe)
    found = recovered(tmp_path, [StoredBlock(cut_and_known.meta, 0, 0)])
    assert [block.meta for block in found] == [good.meta]
    assert set(tmp_path.iterdir()) == others | {file_of(tmp_path, good)}
    assert caplog.text.count("discarded") == 1 and "discarded 5 of 5" in caplog.text


@pytest.mark.parametrize("how", ["deleted", "found missing"])
async def test_an_outdated_record_does_not_hide_a_newer_copy(tmp_path, how):
    old = sample_lease(1, 100)
    new = sample_lease(2, 100, address=old.meta.address)
    async with opened(tmp_path) as files:
        [location] = await files.write([old])
        if how == "deleted":
            await files.delete([(old.meta.address, location)])
        else:
            file_of(tmp_path, old).unlink()
            record = [old.meta.address], [old.meta.size], [location]
            assert await files.listing().confirm(*record) == [False]
        await files.write([new])
    found = recovered(tmp_path, [StoredBlock(old.meta, location, 7)])
    assert [block.meta for block in found] == [new.meta]


async def test_recovery_opens_no_file_that_the_index_knows(tmp_path):
    lease = sample_lease(1, 100)
    async with opened(tmp_path) as files:
        await files.write([lease])
    known = [StoredBlock(lease.meta, 0, 5)]
    with stalled(file_of(tmp_path, lease)) as is_waiting:
        assert recovered(tmp_path, known) == known and not is_waiting()


def test_a_newer_format_stops_the_start_and_nothing_is_removed(tmp_path):
    body = struct.pack("<I", 2).ljust(4080, b"\0")
    for layer in range(20):
        (tmp_path / f"0123456789abcdef-{layer}.kvb").write_bytes(b"headerless")
    newer = tmp_path / "0123456789abcdef-9.kvb"
    newer.write_bytes(b"\x89KVB\r\n\x1a\n" + struct.pack("<Q", checksum(body)) + body)
    with pytest.raises(StartupError, match=f"{newer} is from a newer release"):
        recovered(tmp_path)
    assert len(os.listdir(tmp_path)) == 20
