"""A daemon that meets a later release's files says so and destroys nothing."""

import shutil
import struct
from contextlib import closing

import pytest
from rocksdict import Options, Rdict

from kvcached.block import checksum
from kvcached.wire import kvb, record
from tests.formats.samples import unpack
from tests.support import DaemonFailed

NEWER = 99


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def open_index(folder):
    options = Options(raw_mode=True)
    return closing(Rdict(str(folder / "index"), options, {"kv": options}))


def block_file(folder):
    body = struct.pack("<I", NEWER).ljust(4096 - 16, b"?")
    header = kvb.MAGIC + struct.pack("<Q", checksum(body)) + body
    (folder / "ssd/0123456789abcdef-0.kvb").write_bytes(header)


def index(folder):
    with open_index(folder) as database:
        database[b"kvcached.format"] = b"%d" % NEWER


def index_record(folder):
    with open_index(folder) as database, closing(database.get_column_family("kv")) as records:
        records[b"\xff" * 36] = bytes([NEWER]) + b"?"


def marks(folder, name="index/clear-marks.json"):
    (folder / name).write_text(f'{{"version": {NEWER}, "marks": {{"of": "another shape"}}}}')


def cluster_marks(folder):
    marks(folder, "ssd/cluster-clear-marks.json")


def retention_log(folder):
    overwrite(folder / "ssd/retained.log", 8, struct.pack("<I", NEWER))


def ledger(folder):
    overwrite(folder / "ram/arena.ledger", 8, struct.pack("<I", NEWER))


def contents(folder):
    """RocksDB rewrites its own files whenever it opens them, so its records stand for them."""
    paths = [*folder.glob("ssd/*"), *folder.glob("ram/*"), *folder.glob("index/*marks.json")]
    with open_index(folder) as database, closing(database.get_column_family("kv")) as records:
        stored = dict(database.items()), dict(records.items())
    # Unused cells at the ledger's end say nothing.
    return {path.name + path.parent.name: path.read_bytes().rstrip(b"\0") for path in paths}, stored


@pytest.mark.parametrize(
    "upgrade", [block_file, index, index_record, marks, cluster_marks, retention_log, ledger]
)
def test_it_refuses_to_start_and_leaves_everything(make_daemon, upgrade):
    daemon = unpack(make_daemon)
    # An ordinary start would remove this and the sample's cleared block.
    shutil.copy(daemon.ssd_dir / "retained.log", daemon.ssd_dir / "0000000000000000-0.kvb")
    upgrade(daemon.folder)
    before = contents(daemon.folder)
    with pytest.raises(DaemonFailed, match=f"version {NEWER}.*upgrade kvcached"):
        daemon.start()
    assert "Traceback" not in daemon.log
    assert contents(daemon.folder) == before


def test_a_new_version_of_block_files_is_one_of_index_records_too():
    """An earlier release trusts the index, and would take a listed newer file for a damaged one."""
    assert record.VERSION >= kvb.VERSION
