"""What the adapter learns from the server: chains, windows, requests and blending."""

import contextlib
from dataclasses import replace

import pytest
from lmcache.integration.vllm.vllm_multi_process_adapter import ParallelStrategy
from lmcache.v1.distributed.api import ipc_key_to_object_keys
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.modules.blend import BlendModule
from lmcache.v1.multiprocess.session import Session
from lmcache.v1.multiprocess.token_codec import pack_token_ids
from lmcache.v1.multiprocess.token_hasher import TokenHasher

from kvcached.connectors.lmcache import _watch
from tests.adapters.lmcache_support import LAYOUT, chunks
from tests.adapters.support import peers
from tests.support import wait_until
from tests.support.records import requests_of


def parents_of(server, keys):
    """Each run that a store of these keys would put, as its length and its parent."""
    objects = server.manager.reserve_write(keys, LAYOUT)
    runs = server.adapter._names.of_store(keys, [objects[key] for key in keys])
    return [(len(run.digests), run.parent) for run in runs]


def digests_of(server, keys):
    (row,) = server.adapter._names.of_lookup(keys, {keys[0].object_group_id: LAYOUT})
    return row.digests


def test_a_full_cache_holds_no_chunk_without_its_head(server, make_daemon):
    daemon = make_daemon(ram_gib=112 * 32768 / 2**30, ssd_gib=0)
    lmcache, client = server(daemon), daemon.client()
    prompts = [chunks(f"prompt {number}", 32) for number in range(8)]
    for keys in prompts:
        assert lmcache.read(keys) == []
        for start in range(0, 32, 8):
            lmcache.write(keys[start : start + 8])
            wait_until(lmcache.is_idle, "the store")
    digests = [digests_of(lmcache, keys) for keys in prompts]
    held = sum(tier is not None for chain in digests for tier in client.locate(chain))
    usable = sum(map(client.match, digests))
    print(f"{held} chunks are held and {usable} usable")
    assert 64 <= usable == held < 8 * 32


def test_one_task_with_two_prompts_makes_two_chains(server):
    lmcache, first, second = server(), chunks("first of two"), chunks("second of two")
    for keys in (first, second):
        lmcache.read(keys)
    expected = [(2, digests_of(lmcache, first)[1]), (4, None)]
    assert parents_of(lmcache, first[2:] + second) == expected


def test_an_answer_s_chunks_follow_the_prompt(server):
    lmcache, session = server(), Session("request", TokenHasher(256))
    session.set_tokens(pack_token_ids(range(1024)))
    hashes = [*session.get_hashes(0, 512), *session.get_hashes(512, 1024)]
    keys = [
        replace(key, chunk_hash=TokenHasher.hash_to_bytes(each))
        for key, each in zip(chunks(""), hashes, strict=True)
    ]
    assert parents_of(lmcache, keys[2:]) == [(2, digests_of(lmcache, keys)[1])]


def test_a_window_hangs_from_the_full_attention_of_its_tokens(server):
    lmcache, full, window = server(), chunks("hybrid"), chunks("hybrid", object_group_id=1)
    lmcache.read(full, window, windows=(-1, 2))
    assert parents_of(lmcache, window) == [(1, each) for each in digests_of(lmcache, full)]
    alone = chunks("sliding", model_name="org/sliding")
    lmcache.read(alone, windows=(2,))
    assert parents_of(lmcache, alone) == [(1, None)] * 4


def test_a_state_is_found_on_a_peer(server, make_daemon):
    near, far = peers(make_daemon)
    full, states = chunks("state"), chunks("state", object_group_id=1)
    writer, reader = server(far), server(near)
    written = writer.save(full)[:3] + writer.save(states[2:3])
    wait_until(lambda: near.client().stats().directory_entries == 5, "the peer to be known")
    assert reader.read(full, states, windows=(-1, 1)) == written


@pytest.mark.parametrize("latent", [True, False])
def test_latent_chunks_are_stored_once_for_any_number_of_ranks(server, shared_daemon, latent):
    def rows(ranks, *, writing):
        """The keys that LMCache makes for the ranks of a vLLM engine."""
        for rank in range(ranks):
            plan = ParallelStrategy(latent, ranks, rank, ranks, 1, 1)
            key = IPCCacheServerKey(
                "org/model", plan.kv_world_size, plan.kv_worker_id, b"", 0, 0, ""
            )
            if plan.is_kv_writer or not writing:
                yield from ipc_key_to_object_keys(key, [f"ranks {latent}".encode()], [0])

    client, writer = shared_daemon.client(), server()
    before = client.stats().warm_blocks
    written = [writer.save(keys) for keys in rows(2, writing=True)]
    assert client.stats().warm_blocks - before == (1 if latent else 2)
    for ranks in (1, 4):
        found = [server().read(keys) for keys in rows(ranks, writing=False)]
        assert found == [written[0] if latent else []] * ranks


def test_a_server_that_blends_shares_nothing_with_one_that_does_not(server, monkeypatch):
    keys, lmcache = chunks("blended"), server()
    monkeypatch.setattr(_watch, "blends", False)
    lmcache.save(keys)
    with contextlib.suppress(TypeError):  # The real one needs a GPU.
        BlendModule()
    assert lmcache.look_up(keys) == []


def test_a_request_counts_once_for_all_ranks_and_only_for_what_l1_lacked(server, daemon):
    ranks = [chunks("counted", kv_rank=rank) for rank in (0, 1)]
    writer, reader = server(daemon), server(daemon, engine_name="reader")
    for keys in ranks:
        writer.save(keys[:3])
        reader.save(keys[:1])
    for request_id in ("whole", "whole"):  # As after a preemption.
        reader.read(*ranks, request_id=request_id)
    reader.read(chunks("new"), request_id="new")
    records = requests_of(daemon, "reader", 2)
    assert [(r["id"], r["engine_tokens"], r["loaded_tokens"], r["cause"]) for r in records] == [
        ("whole", 256, 512, "never_seen"),
        ("new", 0, 0, "never_seen"),
    ]
    assert daemon.client().stats().tokens_saved == 512
