"""Version 1 of what a stopped daemon's folder does not show. Never replace a sample."""

import os
import shutil

from kvcached.cluster import membership
from kvcached.core.marks import ClearMarks
from kvcached.endpoint import Endpoint
from kvcached.services import cluster_clear
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.simulator.trace import read_trace
from kvcached.wire.selector import Selector
from tests.formats.samples import FOLDER, SAVED, unpack
from tests.local.blocks import chain
from tests.support import wait_until

MORE = FOLDER / "version-1-more"


def test_a_retention_that_lasts_until_2100(make_daemon):
    daemon = unpack(make_daemon)
    shutil.copy(MORE / "retained.log", daemon.ssd_dir)
    cache = daemon.start().client(timeout=30)
    assert cache.stats().retained_bytes == 3 * 8192
    assert cache.release(SAVED[1]) == 3


def test_an_arena_with_a_lease_and_a_block_in_the_middle_of_a_slide(make_daemon):
    daemon = unpack(make_daemon)
    for name in ("arena", "arena.ledger"):
        shutil.copy(MORE / name, daemon.folder / "ram")
    os.truncate(daemon.folder / "ram/arena", 65536)
    _, digests, blocks = chain("sliding", 1, 8192)
    with (
        (daemon.folder / "ram/arena.ledger").open("rb") as ledger,
        os.fdopen(SessionLocks(ledger.fileno()).take(7)),
    ):
        cache = daemon.start().client(timeout=30)
        assert cache.get(digests) == blocks
        assert cache.stats().ram_used_bytes == 8192 + 3 * 4096
    wait_until(lambda: cache.stats().ram_used_bytes == 8192, "the lease to end")


def test_marks_of_a_cluster():
    marks = ClearMarks()
    MarksFile([MORE], cluster_clear.FILE_NAME).load_into(marks)
    assert marks.marks == {Selector("cleared"): 1798190987096353274}


def test_a_trace():
    trace = read_trace(str(MORE / "trace.jsonl"))
    assert [tuple(request.blocks) for request in trace.requests] == [(1, 2, 3), (1, 2, 4)]
    assert trace.requests[1].seconds == 1.5
    assert (trace.block_tokens, trace.requests[0].block_bytes) == (16, 4096)


def test_a_member_in_etcd_and_a_newer_one(caplog):
    record = (MORE / "member.json").read_bytes()
    assert membership._unpack(b"key", record) == ("node-a", Endpoint("192.0.2.1", 7091))
    assert membership._unpack(b"key", record.replace(b": 1,", b": 2,")) is None
    assert "not a member record of version 1" in caplog.text
