"""Several pools and several ranks, on SGLang's real host pools and through its real backup."""

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolTransfer
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvcached.connectors import Unsupported
from kvcached.connectors._shared import transfer
from kvcached.connectors.sglang import _memory, _sharding, _watch
from tests.adapters.sglang_pools import back_up, everywhere, pool_of, trailing
from tests.adapters.sglang_support import (
    PAGE,
    configure,
    create_backend,
    digest_of,
    fill,
    host_pool,
    page_bytes,
    slots,
)
from tests.adapters.support import peers
from tests.support import wait_until

KEYS = [f"page {number}" for number in range(12)]
PAGES = list(range(20, 8, -1))
WINDOW = 3
USUAL = ("layer_first", "page_first", "page_first_direct")


@pytest.fixture
def backend(shared_daemon, models):
    """Makes one on an empty daemon, from its pools by name."""
    shared_daemon.client().clear()
    made = []

    def make(kv, *, daemon=shared_daemon, engine=(), ranks=(), **others):
        configure(models[0], **dict(engine))
        extra = {"uds": str(daemon.uds), "timeout": 30}
        made.append(create_backend(kv, extra, others, **dict(ranks)))
        _watch.current.admit_chain(KEYS[0], salt=None)
        _watch.current.window_tokens = WINDOW * PAGE - 1
        for seed, pool in enumerate((kv, *others.values())):
            fill(pool, 10 * len(made) + seed)
        return made[-1]

    yield make
    for each in made:
        each.close()


def restorable(backend, *others):
    result = backend.batch_exists_v2(KEYS, list(others))
    assert result.kv_hit_pages == max(result.restorable_prefix_pages, default=0)
    return result.restorable_prefix_pages


def state(end, page=1):
    return trailing("mamba", [KEYS[end - 1]], [page], size=1)


def blocks(daemon):
    return daemon.client().stats().warm_blocks


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((k, n) for k in ("dsa", "qsa", "keys_only", "v4_pages", "v4_state") for n in USUAL),
        *((k, n) for k in ("mamba", "convolution", "asymmetric") for n in USUAL[1:]),
    ],
)
def test_a_further_pool_s_pages_come_back_exactly_and_nothing_else_changes(backend, kind, layout):
    written, read = pool_of(kind, layout), pool_of(kind, layout)
    writer, reader = (backend(host_pool(), other=each) for each in (written, read))
    size, targets = read.page_size, [read.size // read.page_size - 1, 0, 7]
    others = [page for page in range(targets[0]) if page not in targets]
    untouched = page_bytes(read, others)

    saving = PoolTransfer("other", slots(PAGES[:3], size), keys=KEYS[:3])
    assert writer.batch_set_v2([saving]) == {"other": [True] * 3}
    loading = PoolTransfer("other", slots([*targets, 8], size), keys=KEYS[:4])
    assert reader.batch_get_v2([loading]) == {"other": [True] * 3 + [False]}
    assert page_bytes(read, targets) == page_bytes(written, PAGES[:3])
    assert page_bytes(read, others) == untouched


def test_a_prefix_ends_where_the_indexer_or_the_draft_does(backend):
    storage = backend(pool_of("mla"), indexer=pool_of("dsa"), draft=pool_of("mla"))
    both = everywhere("indexer"), everywhere("draft")
    assert back_up(storage, KEYS[:4], PAGES[:4], both) == 4 * PAGE
    back_up(storage, KEYS[4:7], PAGES[4:7], [everywhere("indexer")], KEYS[:4])
    back_up(storage, KEYS[7:], PAGES[7:], earlier=KEYS[:7])
    result = storage.batch_exists_v2(KEYS, both)
    assert result.extra_pool_hit_pages == {"kv": 12, "indexer": 7, "draft": 4}
    assert result.restorable_prefix_pages == [1, 2, 3, 4]
    assert restorable(storage, everywhere("unknown")) == []


def test_a_prefix_ends_only_where_both_a_state_and_a_whole_window_are(backend):
    storage = backend(host_pool(), swa=host_pool(), mamba=pool_of("mamba"))
    for first, end, has_state in ((0, 2, True), (2, 7, True), (7, 8, False), (8, 12, True)):
        keys, pages = KEYS[first:end], PAGES[first:end]
        others = [trailing("swa", keys, pages), *[state(end)] * has_state]
        back_up(storage, keys, pages, others, KEYS[:first])
    window = trailing("swa", KEYS[:WINDOW])
    assert restorable(storage, window) == [1, 2, 7, 8, 12]
    assert restorable(storage, window, state(1)) == [2, 7, 12]


def test_a_window_is_stored_at_a_prompt_s_end_and_where_the_next_parts_from_it(
    backend, shared_daemon
):
    storage, window = backend(host_pool(), swa=host_pool()), trailing("swa", KEYS[:WINDOW])
    back_up(storage, KEYS, PAGES, [trailing("swa", KEYS, PAGES)])
    assert (restorable(storage, window), blocks(shared_daemon)) == ([12], 2 * (12 + WINDOW))
    other = [*KEYS[:6], *"abcdef"]
    back_up(storage, other, PAGES, [trailing("swa", other, PAGES)])
    assert restorable(storage, window) == [6, 12]

    pool, earlier = storage._pools["swa"].host, HiCacheStorageExtraInfo(KEYS[:3])
    loaded = storage.batch_get_v2([trailing("swa", KEYS[3:6], [0, 1, 2])], earlier)
    assert loaded == {"swa": [True] * 3}
    assert page_bytes(pool, [0, 1, 2]) == page_bytes(pool, PAGES[3:6])


@pytest.mark.parametrize("model", ["hybrid", "deepseek_v4"])
def test_windows_and_states_hang_from_the_full_attention_that_was_saved_before_them(
    backend, monkeypatch, model
):
    others = [trailing("swa", KEYS, PAGES), state(12)]
    pools, anchor = {"swa": pool_of("mla"), "mamba": pool_of("mamba")}, "kv"
    if model == "deepseek_v4":
        pools, anchor = {"swa": pools["swa"], "c4": pool_of("v4_pages")} | pools, "c4"
        others.append(everywhere("c4"))
    storage = backend(pool_of("mla" if model == "hybrid" else "v4_anchor"), **pools)
    puts, save = [], transfer.save

    def spy(link, memory, scope, digests, *arguments, **options):
        assert "needs" not in scope.fields
        puts.append((digests, options["parent"]))
        return save(link, memory, scope, digests, *arguments, **options)

    monkeypatch.setattr(transfer, "save", spy)
    assert back_up(storage, KEYS, PAGES, others) == 12 * PAGE
    full = [digest_of(storage, key, anchor) for key in KEYS]
    assert puts == [
        (full, None),
        ([digest_of(storage, key, "swa") for key in KEYS[:-4:-1]], full[-1]),
        ([digest_of(storage, KEYS[-1], "mamba")], full[-1]),
    ]
    assert restorable(storage, trailing("swa", KEYS[:WINDOW]), *others[1:]) == [12]


def test_a_full_cache_keeps_the_states_of_the_prefixes_that_it_keeps(backend, make_daemon):
    daemon = make_daemon(ram_gib=2 / 1024, ssd_gib=0)
    storage, found = backend(pool_of("mla"), mamba=pool_of("mamba"), daemon=daemon), []
    prompts = [[f"{key} of {number}" for key in KEYS] for number in range(40)]
    for keys in prompts:
        _watch.current.admit_chain(keys[0], salt=None)
        back_up(storage, keys, PAGES, [trailing("mamba", keys[-1:], [1], size=1)])
    for keys in prompts:
        (held,) = daemon.client().locate([digest_of(storage, keys[-1], "mamba")])
        found.append(storage.batch_exists_v2(keys, [state(1)]).kv_hit_pages)
        assert found[-1] == (12 if held else 0)
    assert (found[0], found[-10:]) == (0, [12] * 10)


def test_a_state_is_found_and_loaded_on_a_peer(backend, make_daemon):
    near, far = peers(make_daemon)
    writer, reader = (backend(host_pool(), mamba=pool_of("mamba"), daemon=d) for d in (far, near))
    back_up(writer, KEYS[:5], PAGES[:5], [state(5)])
    back_up(writer, KEYS[5:], PAGES[5:], earlier=KEYS[:5])
    wait_until(lambda: restorable(reader, state(1)) == [5], "the peer to be known")
    loaded = reader.batch_get_v2([state(5, page=9)], HiCacheStorageExtraInfo(KEYS[:4]))
    assert loaded == {"mamba": [True]}
    ours, theirs = (each._pools["mamba"].host for each in (reader, writer))
    assert page_bytes(ours, [9]) == page_bytes(theirs, [1])


def ranks_of(backend, size, kind="mha", layout="page_first", engine=(), **others):
    """The model has two KV heads."""
    changes = {"head_num": max(1, 2 // size)} if kind == "mha" else {}
    return [
        backend(
            host_pool(kind, layout, **changes),
            engine=engine,
            ranks={"tp_size": size, "tp_rank": rank},
            **{name: make() for name, make in others.items()},
        )
        for rank in range(size)
    ]


def heads_of(storage, pages):
    """By SGLang's own views of its layers, as (keys or values and layer, token, head, byte)."""
    pool = storage.mem_pool_host
    if pool.layout == "page_head":
        return pool.kv_buffer[:, pages].permute(0, 4, 1, 3, 2, 5).contiguous().view(torch.uint8)
    if pool.layout == "page_first_direct":
        return pool.kv_buffer[:, pages].view(torch.uint8)
    layers = torch.stack([*pool.k_data_refs, *pool.v_data_refs])
    return layers[:, slots(pages)].view(torch.uint8)


@pytest.mark.parametrize("layout", [*USUAL, "page_head"])
@pytest.mark.parametrize(("saving", "loading"), [(1, 2), (2, 1), (1, 4)])
def test_another_number_of_ranks_loads_the_very_bytes(backend, layout, saving, loading):
    writers, readers = (ranks_of(backend, size, layout=layout) for size in (saving, loading))
    for each in writers:
        back_up(each, KEYS, PAGES)
    for each in readers:
        assert each.batch_exists(KEYS) == 12
        assert all(each.batch_get_v1(KEYS, slots(range(12))))
    saved = torch.cat([heads_of(each, PAGES) for each in writers], dim=-2)
    loaded = torch.cat([heads_of(each, list(range(12))) for each in readers], dim=-2)
    assert torch.equal(loaded, saved.repeat_interleave(max(1, loading // 2), dim=-2))


@pytest.mark.parametrize(("kind", "size", "shards"), [("mla", 2, 1), ("mha", 4, 2)])
def test_what_ranks_repeat_is_stored_once_and_they_take_turns(
    backend, shared_daemon, kind, size, shards
):
    ranks, saved_by = ranks_of(backend, size, kind), [0] * size
    for at, key in enumerate(KEYS):
        for rank, each in enumerate(ranks):
            before = blocks(shared_daemon)
            assert back_up(each, [key], [at], earlier=KEYS[:at]) == PAGE
            saved_by[rank] += blocks(shared_daemon) - before
    assert sum(saved_by) == 12 * shards
    assert min(saved_by) >= 3
    (single,) = ranks_of(backend, 1, kind)
    assert [each.batch_exists(KEYS) for each in (*ranks, single)] == [12] * (size + 1)


def test_each_machine_of_an_engine_saves_its_own_copy(backend):
    engine = {"tp_size": 4, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}
    pools = [each._pools["kv"] for each in ranks_of(backend, 4, "mla", engine=engine)]
    for key in KEYS:
        turns = [pool.saves(key) for pool in pools]
        assert sum(turns[:2]) == sum(turns[2:]) == 1


@pytest.mark.parametrize("name", ["mamba", "draft"])
def test_beside_latent_attention_each_rank_keeps_its_own_state_or_draft(backend, name):
    others = {name: lambda: pool_of("mamba" if name == "mamba" else "mha")}
    ranks, (single,) = (ranks_of(backend, size, "mla", **others) for size in (2, 1))
    wanted = (lambda: state(12)) if name == "mamba" else (lambda: everywhere("draft"))
    back_up(ranks[0], KEYS, PAGES, [wanted()])
    assert restorable(ranks[1], wanted()) == []
    back_up(ranks[1], KEYS, PAGES, [wanted()])
    assert [restorable(each, wanted())[-1:] for each in (*ranks, single)] == [[12], [12], []]


@pytest.mark.parametrize("doubt", ["architecture", "dummy", "quantised"])
def test_where_the_bytes_are_not_certain_another_number_of_ranks_misses(
    backend, monkeypatch, doubt
):
    engine = {"dummy": {"load_format": "dummy", "random_seed": 1}}.get(doubt, {})
    if doubt == "architecture":
        monkeypatch.setattr(_sharding, "EVENLY_DIVIDED", ())
    elif doubt == "quantised":
        engine = {"quantization": "fp8"}
    ranks, (single,) = (ranks_of(backend, size, engine=engine) for size in (2, 1))
    for each in ranks:
        back_up(each, KEYS, PAGES)
    assert [each.batch_exists(KEYS) for each in (*ranks, single)] == [12, 12, 0]


def test_the_self_test_covers_every_pool_and_shard(backend, monkeypatch):
    tested = []
    monkeypatch.setattr(transfer, "self_test", lambda memory, _: tested.append(memory.block_bytes))
    storage = backend(host_pool(), swa=host_pool(), mamba=pool_of("mamba"))
    sizes = [len(page_bytes(pool.host, [0])[0]) for pool in storage._pools.values()]
    assert tested == [sizes[0] // 2] * 2 + [sizes[1] // 2] * 2 + [sizes[2]]


def test_a_pool_with_a_buffer_that_we_would_leave_out_is_refused(backend):
    pool = pool_of("mamba")
    pool.get_hybrid_pool_buffer = lambda: [pool.temporal_buffer, *pool.conv_buffer]
    with pytest.raises(Unsupported, match="pages of its mamba pool"):
        backend(host_pool(), mamba=pool)


def test_an_unknown_pool_or_page_size_is_refused_by_name(backend):
    with pytest.raises(Unsupported, match="its swa pool has pages of another size"):
        backend(host_pool(), swa=host_pool(page=32))
    pool = host_pool()
    pool.__class__ = type("Newer", (MHATokenToKVPoolHost,), {})
    with pytest.raises(Unsupported, match="of the class Newer"):
        backend(host_pool(), swa=pool)
    assert _memory.head_axis(pool) is None
