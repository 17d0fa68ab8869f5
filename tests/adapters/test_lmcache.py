"""The adapter under LMCache's real storage manager and benchmark."""

import select
import subprocess
import sys
import threading
from abc import abstractmethod
from dataclasses import fields, replace

import pytest
import torch
from lmcache.v1.distributed import api
from lmcache.v1.distributed.api import (
    MemoryLayoutDesc,
)
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey

from kvcached import InvalidRequest
from kvcached.connectors import Unsupported
from kvcached.connectors.lmcache import KvcachedL2Adapter, _fit, _tasks
from tests.adapters.lmcache_support import LAYOUT, chunks, plugin
from tests.adapters.support import block_file, damage, move_to_ssd, offline, outage_lines, peers
from tests.support import wait_until


@pytest.fixture
def keys(request):
    return chunks(request.node.name)


def test_lmcache_bench_l2_verifies(daemon):
    command = "-m lmcache.cli.main bench l2 --no-skip-verify --num-keys 8 --in-flight 2 --rounds 2"
    options = "--data-size-kb 256 --lookup-max-hit-rate 1 --l2-adapter"
    done = subprocess.run(
        offline(sys.executable, *command.split(), *options.split(), plugin(daemon, timeout=30)),
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "All 16 keys data verified OK" in done.stdout + done.stderr
    assert daemon.client().stats().hits >= 32


def test_another_server_reads_each_conversation_from_ram_and_ssd(server, daemon):
    conversations = [chunks(name) for name in "abcdef"]
    writer = server(daemon)
    written = [writer.write(keys) for keys in conversations]
    client = daemon.client()
    wait_until(lambda: client.stats().warm_blocks == 24, "the stores")
    assert list(map(server(daemon).read, conversations)) == written
    move_to_ssd(daemon)
    assert list(map(server(daemon).read, conversations)) == written
    wait_until(lambda: client.stats().pinned_bytes == 0, "the pins to end")


def test_a_server_reads_from_a_peer(server, make_daemon, keys):
    near, far = peers(make_daemon)
    written, reader = server(far).save(keys), server(near)
    wait_until(lambda: len(reader.look_up(keys)) == 4, "the peer to be known")
    assert reader.read(keys) == written


@pytest.mark.parametrize("pack", [True, False])
def test_a_server_reads_what_another_packed_or_left_plain(server, keys, pack):
    writer = server(pack=pack)
    written = writer.write(keys, packable=keys[:2] + keys[3:])
    status, plain = writer.adapter.report_status, len(written[0])
    wait_until(lambda: status()["saved_kv_bytes"] == 4 * plain, "the store")
    assert status()["saved_stored_bytes"] == plain + 3 * (25216 if pack else plain)
    assert server(pack=not pack).read(keys) == written


def test_objects_with_several_tensors_come_back(server, keys):
    shapes = [torch.Size([2, 1, 256, 16]), torch.Size([1, 3, 256, 5])]
    layout = MemoryLayoutDesc(shapes, [torch.float16, torch.uint8])
    written = server().save(keys, layout)
    assert server().read(keys, layout=layout) == written


@pytest.mark.parametrize(
    "change",
    [
        {"key": {"model_name": "org/other"}},
        {"key": {"kv_rank": 1}},
        {"key": {"object_group_id": 1}},
        {"key": {"cache_salt": "tenant"}},
        {"layout": MemoryLayoutDesc(LAYOUT.shapes, [torch.float16])},
        {"layout": MemoryLayoutDesc([torch.Size([2, 4, 256, 8])], LAYOUT.dtypes)},
        {"params": {"revision": "2"}},
        {"params": {"tenant": "other"}},
    ],
    ids=["model", "rank", "group", "salt", "dtype", "shape", "revision", "tenant"],
)
def test_whatever_changes_the_bytes_is_a_miss(server, keys, change):
    written = server().save(keys)
    others = [replace(key, **change.get("key", {})) for key in keys]
    reader = server(**change.get("params", {}))
    assert reader.read(others, layout=change.get("layout", LAYOUT)) == []
    assert server().read(keys) == written


def test_without_a_revision_a_server_shares_nothing(server, keys, caplog):
    writer = server(revision=None)
    assert '"revision"' in caplog.text
    written = writer.save(keys)
    assert server(revision=None).read(keys) == []

    assert writer.look_up(keys) == [0, 1, 2, 3]
    assert writer.read(keys) == written


@pytest.mark.parametrize("revision", [None, "1"])
def test_only_a_revision_outlasts_a_clear_of_l1(server, keys, revision):
    def forgotten():
        writer.manager.clear()
        return writer.manager.get_l1_usage()[0] == 0

    writer = server(revision=revision)
    written = writer.save(keys)
    wait_until(forgotten, "L1 to empty")
    assert writer.read(keys) == (written if revision else [])


def test_every_field_of_a_request_is_classified():
    in_keys = {"cache_salt", "end", "model_name", "start", "token_bytes", "worker_id", "world_size"}
    harmless = {"num_kv_readers", "request_id"}
    judged_one_by_one = {"request_configs"}
    names = {field.name for field in fields(IPCCacheServerKey)}
    assert names == in_keys | harmless | judged_one_by_one


def test_a_request_s_options_decide_what_is_cached(server, daemon, keys):
    def having(keys, **options):
        options = {f"lmcache.{name}": value for name, value in options.items()}
        return [replace(key, extra_attributes=options) for key in keys]

    def uncached():
        return writer.adapter.report_status()["uncached"]

    writer = server(daemon)
    writer.write(having(chunks("private"), skip_save=True))
    writer.write(having(chunks("thinned"), token_drop={"algorithm": "any"}))
    wait_until(lambda: set(uncached()) == {"opt_out", "lmcache.token_drop"}, "the stores")
    written = writer.save(having(keys, max_offload_tokens=4096, skip_save=False))
    assert daemon.client().stats().warm_blocks == 4
    assert server(daemon).read(having(keys, skip_save=True)) == written
    assert server(daemon).read(having(keys, token_drop={"algorithm": "any"})) == []


def test_one_salt_s_chunks_can_be_cleared(server, daemon):
    rows = [chunks("same", cache_salt=salt) for salt in ("", "a", "b")]
    writer = server(daemon)
    for row in rows:
        writer.save(row)
    assert daemon.client().clear(salt="a") == 4
    assert [len(writer.look_up(row)) for row in rows] == [4, 0, 4]


def test_the_model_setting_names_one_model(server, keys):
    moved = [replace(key, model_name="/copy") for key in keys]
    writer = server(model="ours")
    written = writer.save(keys)
    assert server(model="ours").read(moved) == written
    assert writer.look_up(moved) == []


def test_ranks_get_the_prefix_that_all_have(server, keys):
    second = [replace(key, kv_rank=1) for key in keys]
    writer = server()
    written = writer.save(keys)[:2] + writer.save(second[:2])
    assert server().read(keys, second) == written


def test_chunks_after_a_gap_are_found_and_nothing_is_pinned(server, shared_daemon, keys):
    server().save([keys[0], *keys[2:]])
    assert server().look_up(keys) == [0, 2, 3]
    client = shared_daemon.client()
    wait_until(lambda: client.stats().pinned_bytes == 0, "the pins to end")


def test_a_chunk_lost_after_the_lookup_ends_the_prefix(server, daemon, keys):
    written = server(daemon).save(keys)
    move_to_ssd(daemon)
    reader = server(daemon)
    (row,) = reader.adapter._names.of_lookup(keys, {0: LAYOUT})
    damage(block_file(daemon, row.digests[2]))
    assert reader.look_up(keys) == [0, 1, 2, 3]
    assert reader.read(keys) == written[:2]


def test_a_fast_engine_recomputes_what_is_on_the_ssd(server, daemon, keys):
    written = server(daemon).save(keys)
    move_to_ssd(daemon)
    # The daemon learns its disk's speed from a read.
    assert server(daemon).read(keys[:1]) == written[:1]
    assert server(daemon, prefill_tokens_per_sec=1e14).read(keys) == written[:1]
    assert server(daemon, prefill_tokens_per_sec=0.01).read(keys) == written


def test_cleared_chunks_do_not_come_back(server, daemon, keys):
    server(daemon).save(keys)
    daemon.client().flush()
    assert daemon.client().clear(model="org/model") == 4
    daemon.restart(kill=True)
    assert server(daemon).read(keys) == []


@pytest.mark.parametrize("trouble", ["absent", "kill", "freeze"])
def test_an_outage_costs_one_wait_and_one_line(server, make_daemon, keys, caplog, trouble):
    def available():
        return lmcache.adapter.report_status()["daemon_available"]

    daemon = make_daemon(start=trouble != "absent")
    lmcache = server(daemon, timeout=1)
    if trouble != "absent":
        wait_until(available)
        caplog.clear()
        getattr(daemon, trouble)()
    written = lmcache.write(keys)
    wait_until(lambda: not available(), "the outage to be noticed")
    assert lmcache.read(chunks("unknown")) == []
    assert lmcache.read(keys) == written
    assert len(outage_lines(caplog)) == 1

    daemon.thaw() if trouble == "freeze" else daemon.start()
    wait_until(available, "the daemon to be used")
    written = lmcache.save(later := chunks("later"))
    assert server(daemon).read(later) == written


def test_every_task_gets_a_result_and_the_queue_is_bounded():
    tasks, gate = _tasks.Tasks("test"), threading.Event()
    broken = tasks.submit(lambda: 1 / 0, "failed")
    assert select.select([tasks], [], [], 60)[0]
    assert [tasks.pop(broken), tasks.pop(broken)] == ["failed", None]

    waiting = [tasks.submit(gate.wait, "failed") for _ in range(_tasks.MAX_PENDING)]
    assert tasks.pop(tasks.submit(gate.wait, "refused")) == "refused"
    gate.set()
    tasks.close()
    assert sorted(tasks.pop_all()) == waiting
    assert tasks.pop(tasks.submit(gate.wait, "closed")) == "closed"


@pytest.mark.parametrize("setting", [{"usd": "x"}, {"chunk_size": 0}, {"revision": 3}], ids=str)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        KvcachedL2Adapter(setting)


def test_a_release_that_does_not_fit_is_named(monkeypatch):
    class Newer(KvcachedL2Adapter):
        @abstractmethod
        def submit_move_task(self): ...

    with pytest.raises(Unsupported, match=r"submit_move_task\. Install LMCache 0\.5"):
        _fit.LMCACHE.require_complete(Newer)
    monkeypatch.delattr(api, "MemoryTags")
    with pytest.raises(Unsupported, match=r"MemoryTags.*Install LMCache 0\.5"):
        _fit.check_interface()
