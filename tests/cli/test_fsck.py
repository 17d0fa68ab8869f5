import shutil

import pytest

from kvcached.wire import kvb
from tests.cluster.helpers import chain
from tests.support import Daemon

BLOCKS = chain("m")


@pytest.fixture(scope="module")
def original():
    with Daemon() as daemon:
        cache = daemon.client(timeout=60)
        cache.clear("another")
        BLOCKS.put(cache)
        cache.flush()
        daemon.stop()
        yield daemon


@pytest.fixture
def node(original, make_daemon):
    copy = make_daemon(start=False)
    shutil.copytree(original.ssd_dir, copy.ssd_dir)
    shutil.copytree(original.index_dir, copy.index_dir)
    return copy


def file(node, number, suffix=""):
    return node.ssd_dir / f"{BLOCKS.digests[number][:8].hex()}-0{suffix}.kvb"


def flip(path, at):
    raw = bytearray(path.read_bytes())
    raw[at] ^= 1
    path.write_bytes(raw)


def contents(node):
    return {path: path.read_bytes() for path in node.folder.glob("*/*")}


def test_each_kind_of_damage_is_found_and_mended_only_on_request(cli, node):
    assert "8 sound block files" in cli(node, "fsck").out
    assert cli(node, "fsck").status == 0
    flip(file(node, 1), -1)
    flip(file(node, 2), 100)
    file(node, 3).write_bytes(file(node, 3).read_bytes()[:8192])
    file(node, 4).unlink()
    file(node, 5).rename(file(node, 5, ".7"))
    shutil.copy(file(node, 6), file(node, 6, ".7"))
    (node.index_dir / "clear-marks.json").write_text("{")
    (notes := node.ssd_dir / "notes.txt").write_text("mine")
    before = contents(node)

    result = cli(node, "fsck", "--json")
    found = {problem["subject"]: problem["what"] for problem in result.data["problems"]}
    expected = {
        file(node, 1): "checksum",
        file(node, 2): "header",
        file(node, 3): "length",
        file(node, 4): "missing",
        file(node, 5, ".7"): "index",
        file(node, 6, ".7"): "same block",
        node.index_dir / "clear-marks.json": "damaged",
    }
    assert result.status == 1 and set(found) == set(map(str, expected))
    assert all(word in found[str(path)] for path, word in expected.items())
    assert contents(node) == before

    assert cli(node, "fsck", "--repair").status == 0
    assert cli(node, "fsck", "--json").data["problem_count"] == 0
    read = node.start().client(timeout=60).get(BLOCKS.digests)
    assert read == [None if 1 <= n <= 4 else block for n, block in enumerate(BLOCKS.blocks)]
    assert notes.read_text() == "mine"
    status, _, err = cli(node, "fsck", "--repair")
    assert status == 1 and "stop it first" in err


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.sst", None])
def test_a_damaged_or_lost_index_is_rebuilt(cli, node, pattern):
    if pattern is None:
        shutil.rmtree(node.index_dir)
    else:
        assert [path.write_bytes(b"rubbish" * 99) for path in node.index_dir.glob(pattern)]
    before = contents(node)
    assert cli(node, "fsck").status == 1 and contents(node) == before
    assert cli(node, "fsck", "--repair").status == 0
    report = cli(node, "fsck", "--json").data
    assert (report["index_records"], report["problem_count"]) == (8, 0)


def test_a_newer_releases_folder_is_left_alone(cli, node, monkeypatch):
    flip(file(node, 1), -1)
    raw = file(node, 2).read_bytes()
    meta = kvb.unpack_header(raw[: kvb.HEADER_BYTES])
    with monkeypatch.context() as patch:
        patch.setattr(kvb, "VERSION", 2)
        file(node, 2).write_bytes(kvb.pack_header(meta) + raw[kvb.HEADER_BYTES :])
    before = contents(node)
    status, _, err = cli(node, "fsck", "--repair")
    assert status == 1 and "upgrade" in err and contents(node) == before


def test_absent_folders_are_named_and_not_made(cli, make_daemon):
    daemon = make_daemon(start=False)
    status, _, err = cli(daemon, "fsck", "--repair")
    assert status == 1 and str(daemon.ssd_dir) in err and not daemon.ssd_dir.exists()
