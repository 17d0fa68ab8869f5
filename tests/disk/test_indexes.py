import os
import random
import struct

import pytest
import trio
from rocksdict import Options, Rdict

from kvcached.abc import IndexSettings, StartupError
from kvcached.backends.memory_index import MemoryIndex
from kvcached.backends.rocksdb_index import RocksIndex
from kvcached.testing import check_index
from tests.disk.faults import flip_bit, mounted

COGNITORAS_RECORD = struct.pack("<Q5sI3QI", 5, b"llama", 4, 4096, 1, 2, 1)
DICE = random.Random(0)
RECORDS = sorted((DICE.randbytes(36), DICE.randbytes(2000)) for _ in range(256))


async def fill(path, records=RECORDS):
    index = RocksIndex(IndexSettings(path))
    await index.apply(records)
    index.close()


def contents(path):
    index = RocksIndex(IndexSettings(path))
    try:
        return list(index.scan())
    finally:
        index.close()


def largest(path, pattern):
    return max(path.glob(pattern), key=os.path.getsize)


async def test_both_conform(caplog):
    await check_index(RocksIndex)
    await check_index(MemoryIndex, durable=False)
    assert not caplog.text


async def test_records_are_raw_in_the_column_family_kv(tmp_path):
    await fill(tmp_path)
    with Rdict(str(tmp_path), Options(raw_mode=True)) as database:
        family = database.get_column_family("kv")
        assert list(family.items()) == RECORDS
        family.close()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_bit(largest(path, "*.sst"), 300_000),
        lambda path: os.truncate(largest(path, "*.sst"), 100),
        lambda path: largest(path, "*.sst").unlink(),
        lambda path: flip_bit(largest(path, "MANIFEST-*"), 20),
        lambda path: largest(path, "MANIFEST-*").unlink(),
        lambda path: (path / "CURRENT").write_text("nonsense"),
        lambda path: (path / "CURRENT").unlink(),
    ],
)
async def test_a_damaged_index_starts_afresh(tmp_path, damage, caplog):
    await fill(tmp_path)
    (tmp_path / "notes.log").write_text("mine")
    damage(tmp_path)
    assert contents(tmp_path) == []
    await fill(tmp_path)
    assert contents(tmp_path) == RECORDS
    assert len(caplog.records) == 1 and "discarded the index" in caplog.text
    assert (tmp_path / "notes.log").read_text() == "mine"


@pytest.mark.parametrize("pattern", ["OPTIONS-*", "rocksdict-config.json"])
async def test_damaged_settings_files_do_not_stop_the_start(tmp_path, pattern):
    await fill(tmp_path)
    for path in tmp_path.glob(pattern):
        path.write_bytes(b"\xff nonsense")
    assert contents(tmp_path) in ([], RECORDS)


def test_cognitoras_index_is_discarded_with_one_line(tmp_path, caplog):
    with Rdict(str(tmp_path), Options(raw_mode=True)) as database:
        database[bytes(32) + b"\4\0\0\0"] = COGNITORAS_RECORD
    assert contents(tmp_path) == contents(tmp_path) == []
    assert len(caplog.records) == 1 and "Cognitora" in caplog.text


@pytest.mark.parametrize("kind", ["plain", "mixed", "with a family kv", "damaged", "no database"])
def test_another_programs_files_are_refused_and_kept(tmp_path, kind):
    if kind == "no database":
        (tmp_path / "20261229.log").write_text("precious")
    else:
        with Rdict(str(tmp_path), Options(raw_mode=True)) as database:
            database[b"\xff" * 36 if kind == "mixed" else b"user:1"] = b"precious"
            if kind == "mixed":
                database[bytes(32) + b"\4\0\0\0"] = COGNITORAS_RECORD
            if kind == "with a family kv":
                database.create_column_family("kv", Options(raw_mode=True)).close()
    if kind == "damaged":
        (tmp_path / "CURRENT").unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(StartupError, match=r"another program's.*kv\.index_dir"):
        contents(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("openings", [0, 3])
async def test_an_index_with_no_marker_is_known_by_its_version_key(tmp_path, openings):
    await fill(tmp_path)
    for _ in range(openings):
        contents(tmp_path)
    (tmp_path / "KVCACHED").unlink()
    assert contents(tmp_path) == RECORDS


async def test_a_newer_index_is_refused_and_kept(tmp_path):
    def set_version(version):
        with Rdict(str(tmp_path), Options(raw_mode=True)) as database:
            database[b"kvcached.format"] = version

    await fill(tmp_path)
    set_version(b"2")
    with pytest.raises(StartupError, match="newer release"):
        contents(tmp_path)
    set_version(b"1")
    assert contents(tmp_path) == RECORDS


async def test_an_index_in_use_is_refused_and_kept(tmp_path):
    await fill(tmp_path)
    first = RocksIndex(IndexSettings(tmp_path))
    with pytest.raises(StartupError, match="lock"):
        contents(tmp_path)
    first.close()
    assert contents(tmp_path) == RECORDS


def test_a_file_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / "index").touch()
    with pytest.raises(StartupError, match="index_dir"):
        contents(tmp_path / "index")


async def test_writes_fail_on_a_full_disk_and_then_resume(tmp_path):
    with mounted(tmp_path, "tmpfs", "size=64m") as path:
        index = RocksIndex(IndexSettings(path))
        with pytest.raises(OSError, match="No space"):
            (path / "filler").write_bytes(bytes(64 << 20))
        with pytest.raises(OSError, match="No space"):
            for _ in range(100):
                await index.apply(RECORDS)
        (path / "filler").unlink()
        with trio.fail_after(60):
            while True:
                try:
                    await index.apply(RECORDS)
                    break
                except OSError:
                    await trio.sleep(0.05)
        index.close()
        assert contents(path) == RECORDS


async def test_damage_that_compaction_finds_fails_writes_until_a_reset(tmp_path):
    # More than the block cache holds, or compaction may never read the file.
    await fill(tmp_path, [(key, record * 6) for key, record in RECORDS])
    index = RocksIndex(IndexSettings(tmp_path))
    os.truncate(largest(tmp_path, "*.sst"), 100_000)
    with pytest.raises(OSError, match="Corruption"), trio.fail_after(60):
        while True:
            await index.apply(RECORDS)
    await index.reset()
    await index.apply(RECORDS[:5])
    index.close()
    assert contents(tmp_path) == RECORDS[:5]
