"""The backend behind SGLang's real factory, on its real host pools."""

import json
import shutil
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache import utils
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity

from kvcached import InvalidRequest
from kvcached.connectors import Unsupported
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors.sglang import _fit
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
from tests.adapters.support import block_file, damage, move_to_ssd, outage_lines
from tests.support import wait_until

PAGES = [5, 2, 9, 3]
BLOCKS = 2 * len(PAGES)  # The model has two KV heads.
LAYOUTS = [
    *(("mha", name) for name in ("layer_first", "page_first", "page_first_direct", "page_head")),
    *(("mla", name) for name in ("layer_first", "page_first", "page_first_direct")),
]


@pytest.fixture
def keys(request):
    return [f"{request.node.name}-{number}" for number in range(len(PAGES))]


@pytest.fixture
def backend(shared_daemon, models, keys):
    """Makes one from changes to the engine's arguments, its pool, its ranks and our settings."""
    made = []

    def make(*, daemon=shared_daemon, model=models[0], engine=(), pool=(), ranks=(), **extra):
        configure(model, **dict(engine))
        extra = {"uds": str(daemon.uds), "timeout": 30, **extra}
        if "name" in extra:
            extra["model"] = extra.pop("name")
        made.append(create_backend(host_pool(**dict(pool)), extra, **dict(ranks)))
        made[-1]._watcher.admit_chain(keys[0], salt=None)
        return made[-1]

    yield make
    for each in made:
        each.close()


def save(backend, keys, seed=1):
    fill(backend.mem_pool_host, seed)
    assert backend.batch_set_v1(keys, slots(PAGES[: len(keys)])) == [True] * len(keys)
    return page_bytes(backend.mem_pool_host, PAGES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_pages_come_back_exactly_and_nothing_else_changes(backend, keys, kind, layout, dtype):
    writer, reader = (
        backend(pool={"kind": kind, "layout": layout, "dtype": dtype}) for _ in range(2)
    )
    saved = save(writer, keys)
    # SGLang reuses the pages as soon as the call returns.
    fill(writer.mem_pool_host, 2)
    pool = reader.mem_pool_host
    fill(pool, 3)
    targets = [pool.page_num - 1, 0, 7, 6]
    others = [page for page in range(pool.page_num) if page not in targets]
    untouched = page_bytes(pool, others)

    assert reader.batch_exists([*keys, "absent"]) == 4
    assert reader.batch_get_v1([*keys, "absent"], slots([*targets, 8])) == [True] * 4 + [False]
    assert page_bytes(pool, targets) == saved
    assert page_bytes(pool, others) == untouched


def test_a_chain_whose_request_was_not_seen_is_neither_saved_nor_loaded(backend, daemon, keys):
    storage = backend(daemon=daemon)
    save(storage, keys)
    unknown = HiCacheStorageExtraInfo(["unknown"])
    assert storage.batch_exists(keys, unknown) == 0
    assert not any(storage.batch_get_v1(keys, slots(PAGES), unknown))
    storage.batch_set_v1(["unknown"], slots([0]))
    assert daemon.client().stats().warm_blocks == BLOCKS


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("image_at", [3, PAGE, 2 * PAGE + 1])
def test_a_chain_with_an_image_is_known_by_its_first_key_and_raw_salt(backend, drafts, image_at):
    def key(**fields):
        image = MediaPrefixIdentity(((image_at, bytes(32)),))
        return RadixKey(array("q", range(99)), cache_salt="mixed", media_identity=image, **fields)

    watcher = backend()._watcher
    tree = SimpleNamespace(page_size=PAGE, tree_core=SimpleNamespace(is_eagle=drafts))
    for each in (key(request_cache_salt="raw"), key(is_bigram=drafts)):
        watcher.on_tree_use(lambda *_: None, tree, SimpleNamespace(key=each))
    chain = utils.get_storage_hash_str(key(is_bigram=drafts).page_aligned(PAGE), page_size=PAGE)
    assert watcher.salt_of(chain[0]) == fingerprint("raw")


def test_a_decoding_engine_loads_and_does_not_save(backend, keys):
    save(backend(), keys[:2])
    mode = {"disaggregation_mode": "decode", "disaggregation_decode_enable_radix_cache": True}
    decoder = backend(engine=mode)
    save(decoder, keys)
    assert decoder.batch_exists(keys) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"engine": {"dtype": "bfloat16"}},
        {"engine": {"kv_cache_dtype": "fp8_e5m2"}},
        {"engine": {"attention_backend": "triton"}},
        {"engine": {"json_model_override_args": '{"rms_norm_eps": 0.1}'}},
        {"engine": {"load_format": "dummy"}},
        {"engine": {"weight_version": "2"}},
        {"engine": {"enable_tf32_matmul": True}},
        {"pool": {"layout": "page_first_direct"}},
        {"pool": {"dtype": torch.float16}},
        {"pool": {"page": 32}},
        {"pool": {"start_layer": 2, "end_layer": 4}},
        {"ranks": {"tp_size": 2, "tp_rank": 1}},
        {"ranks": {"tp_size": 4}},
        {"ranks": {"tp_size": 2, "pp_size": 2}},
        {"ranks": {"tp_size": 2, "attn_cp_size": 2, "attn_cp_rank": 1}},
        {"engine": {"mamba_ssm_dtype": "float16"}},
        {"engine": {"linear_attn_backend": "flashinfer"}},
        {"revision": "other"},
        {"tenant": "other"},
    ],
    ids=lambda change: json.dumps(change, default=str),
)
def test_whatever_changes_the_bytes_is_a_miss(backend, keys, change):
    base = {"ranks": {"tp_size": 2}}
    save(backend(**base), keys)
    assert backend(**base).batch_exists(keys) == 4
    other = backend(**base | change)
    assert other.batch_exists(keys) == 0
    assert not any(other.batch_get_v1(keys, slots(PAGES, other.mem_pool_host.page_size)))


def test_new_weights_in_the_same_folder_are_a_miss(backend, keys, models, tmp_path):
    folder = shutil.copytree(models[0], tmp_path / "model")
    save(backend(model=folder), keys)
    assert backend(model=folder).batch_exists(keys) == 4
    shutil.copy(models[1] / "model.safetensors", folder)
    assert backend(model=folder).batch_exists(keys) == 0


def test_a_save_continues_its_chain(backend, keys, monkeypatch):
    storage, parents = backend(), []
    save_pages = transfer.save

    def spy(*arguments, **options):
        parents.append(options["parent"])
        return save_pages(*arguments, **options)

    monkeypatch.setattr(transfer, "save", spy)
    assert all(storage.batch_set_v1(keys[:2], slots([0, 1]), HiCacheStorageExtraInfo([])))
    assert all(storage.batch_set_v1(keys[2:], slots([2, 3]), HiCacheStorageExtraInfo(keys[:2])))
    assert parents == [None, None, *(digest_of(storage, keys[1], shard=n) for n in (0, 1))]


def test_conversations_keep_their_own_bytes_through_the_ssd(backend, daemon):
    def converse(number):
        return save(storages[number], [f"{number}-{page}" for page in PAGES], seed=number)

    def restore(number):
        fill(pool := storages[number].mem_pool_host, 99)
        keys = [f"{number}-{page}" for page in PAGES]
        wait_until(lambda: all(storages[number].batch_get_v1(keys, slots(PAGES))))
        return page_bytes(pool, PAGES)

    storages = [backend(daemon=daemon) for _ in range(6)]
    for number, storage in enumerate(storages):
        storage._watcher.admit_chain(f"{number}-{PAGES[0]}", salt=None)
    with ThreadPoolExecutor(6) as threads:
        saved = list(threads.map(converse, range(6)))
        move_to_ssd(daemon)
        assert list(threads.map(restore, range(6))) == saved
    client = daemon.client()
    wait_until(lambda: client.stats().pinned_bytes == 0, "the pins to end")


def test_a_page_lost_after_the_lookup_ends_the_load(backend, daemon, keys):
    writer = backend(daemon=daemon)
    saved = save(writer, keys)
    move_to_ssd(daemon)
    reader = backend(daemon=daemon)
    assert reader.batch_exists(keys) == 4
    damage(block_file(daemon, digest_of(reader, keys[2])))
    assert reader.batch_get_v1(keys, slots(PAGES)) == [True, True, False, False]
    assert page_bytes(reader.mem_pool_host, PAGES[:2]) == saved[:2]


def test_a_fast_engine_recomputes_what_is_on_the_ssd(backend, daemon, keys):
    save(backend(daemon=daemon), keys)
    assert backend(daemon=daemon, prefill_tokens_per_sec=1e14).batch_exists(keys) == 4
    move_to_ssd(daemon)
    # The daemon learns its disk's speed from a read.
    assert backend(daemon=daemon).batch_get_v1(keys[:1], slots([0])) == [True]
    assert backend(daemon=daemon, prefill_tokens_per_sec=1e14).batch_exists(keys) == 1
    assert backend(daemon=daemon, prefill_tokens_per_sec=0.01).batch_exists(keys) == 4


@pytest.mark.parametrize("trouble", ["absent", "kill", "freeze"])
def test_an_outage_costs_one_wait_and_one_line(backend, make_daemon, keys, caplog, trouble):
    daemon = make_daemon(start=trouble != "absent")
    storage = backend(daemon=daemon, timeout=1)
    if trouble != "absent":
        wait_until(lambda: storage._link.up)
        caplog.clear()
        getattr(daemon, trouble)()
    assert not any(storage.batch_set_v1(keys, slots(PAGES)))
    assert not storage._link.up
    assert storage.batch_exists(keys) == 0
    assert not any(storage.batch_get_v1(keys, slots(PAGES)))
    assert len(outage_lines(caplog)) == 1

    daemon.thaw() if trouble == "freeze" else daemon.start()
    wait_until(lambda: all(storage.batch_set_v1(keys, slots(PAGES))), "the daemon to be used")


def test_a_clear_empties_only_this_engine_s_cache_on_all_its_ranks(backend, keys):
    first, second, other_engine = (
        backend(pool={"kind": "mla"}, ranks={"tp_size": 2, "tp_rank": rank}) for rank in (0, 1, 0)
    )
    for rank in (first, second):
        save(rank, keys)
    for _ in range(2):
        first.clear()
        second.clear()
        assert [each.batch_exists(keys) for each in (first, second, other_engine)] == [0, 0, 4]
        for rank in (first, second):
            save(rank, keys)
        assert [each.batch_exists(keys) for each in (first, second)] == [4, 4]


def test_the_same_weights_in_another_folder_hit_under_one_name(backend, keys, models, tmp_path):
    copy = shutil.copytree(models[0], tmp_path / "copy")
    save(backend(name="ours"), keys)
    found = [backend(model=each, name="ours").batch_exists(keys) for each in (copy, models[1])]
    assert found == [4, 0]


def test_the_weights_of_experts_on_the_cpu_count(backend, keys, models, tmp_path):
    folder = shutil.copytree(models[0], tmp_path / "experts")
    engine = {"kt_weight_path": str(folder)}
    save(backend(engine=engine), keys)
    assert backend(engine=engine).batch_exists(keys) == 4
    shutil.copy(models[1] / "model.safetensors", folder)
    assert backend(engine=engine).batch_exists(keys) == 0


@pytest.mark.parametrize(
    "engine", [{"weight_cache_mode": "client"}, {"delete_ckpt_after_loading": True}], ids=str
)
def test_weights_that_may_not_be_the_files_need_a_revision(backend, daemon, keys, engine):
    save(backend(daemon=daemon, engine=engine), keys)
    assert daemon.client().stats().warm_blocks == 0
    save(backend(daemon=daemon, engine=engine, revision="1"), keys)
    assert daemon.client().stats().warm_blocks == BLOCKS


def test_an_unlisted_setting_or_variable_stops_the_backend(backend, keys, monkeypatch):
    save(backend(revision="1"), keys)
    hooked = backend(engine={"forward_hooks": [{"name": "steer"}]}, revision="1")
    assert (hooked.batch_exists(keys), hooked._watcher.stopped[0]) == (0, "forward_hooks")
    monkeypatch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1")
    assert backend(revision="1").batch_exists(keys) == 0


@pytest.mark.parametrize("change", ["nothing", "file", "link", "folder"])
def test_files_that_change_during_the_start_stop_the_backend(backend, models, tmp_path, change):
    first, second = (shutil.copytree(each, tmp_path / each.name) for each in models)
    (link := tmp_path / "current").symlink_to(first)
    for folder in (first, second):  # As in a folder that has been written, and left alone.
        (folder / "log").touch()
    time.sleep(0.05)  # File times are coarser than the clock.
    scheduler = SimpleNamespace(scheduler_startup_begin=time.perf_counter())
    time.sleep(0.05)
    if change == "file":
        shutil.copy(second / "model.safetensors", first)
    elif change == "link":
        link.unlink()
        link.symlink_to(second)
    elif change == "folder":
        first.rename(tmp_path / "old")
        second.rename(first)
    watcher = backend(model=link)._watcher
    watcher._check_files(scheduler)
    assert bool(watcher.stopped) == (change != "nothing")


def test_an_engine_that_was_not_watched_from_its_launch_is_refused(backend):
    with pytest.raises(Unsupported, match="attach at launch"):
        backend(engine={"hicache_storage_backend": None})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pool": {"layout": "page_unified"}}, "--hicache-mem-layout is page_unified"),
        ({"engine": {"quantization_param_path": "nobody/nothing"}}, '"revision"'),
    ],
)
def test_what_cannot_be_restored_is_refused_by_name(backend, change, message):
    with pytest.raises(Unsupported, match=message):
        backend(**change)


def test_the_decode_offload_s_copy_of_the_extra_config_is_accepted(backend, keys):
    """SGLang hands that backend its own keys too."""
    theirs = {"hicache_storage_pass_prefix_keys": True, "prefetch_threshold": 64}
    theirs |= {"prefetch_timeout_base": 1, "prefetch_timeout_per_ki_token": 0.25}
    save(backend(), keys)
    assert backend(**theirs).batch_exists(keys) == 4


@pytest.mark.parametrize(("page", "warns"), [(1, True), (PAGE, False)])
def test_small_pages_get_a_warning(backend, caplog, page, warns):
    backend(pool={"page": page})
    assert ("Set --page-size to 64" in caplog.text) == warns


def test_a_hub_model_is_named_by_its_commit(tmp_path, monkeypatch, models):
    from kvcached.connectors.sglang._scope import _identify

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--org--name", "ab" * 20
    for name, text in (("refs/main", commit), (f"snapshots/{commit}/config.json", "{}")):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    configure(models[0])
    assert (
        _identify("org/name").name
        == _identify(str(repository / "snapshots" / commit)).name
        == commit
    )


@pytest.mark.parametrize(
    "setting",
    [{"usd": "x"}, {"uds": 3}, {"timeout": 0}, {"revision": ""}, {"prefill_tokens_per_sec": "9"}],
    ids=str,
)
def test_a_bad_setting_is_named(backend, setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        backend(**setting)


def test_a_release_whose_keys_have_no_salt_is_refused(monkeypatch):
    monkeypatch.delattr(utils, "storage_namespace_seed")
    with pytest.raises(Unsupported, match=r"storage_namespace_seed.*Install SGLang 1\.0"):
        _fit.check_interface()
