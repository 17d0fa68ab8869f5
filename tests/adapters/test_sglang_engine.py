"""Whole SGLang engines. A hit is one that SGLang itself ascribes to storage."""

import contextlib

import pytest
from sglang.srt.mem_cache.utils import get_hash_str

from tests.adapters.sglang_engines import BLOCKS, PAGES, PROMPT, WHOLE, save_adapter
from tests.adapters.sglang_support import PAGE, configure, create_backend, digest_of, host_pool
from tests.adapters.support import block_file, damage, move_to_ssd
from tests.connectors.models import tiny_model, tokens
from tests.support import wait_until

pytestmark = pytest.mark.timeout(600)


def test_a_second_engine_loads_from_ram_and_ssd_and_survives_a_lost_page(engines, daemon, models):
    with engines.running(daemon, models[0], chunked_prefill_size=64) as engine:
        cold = engine.compute(daemon)
    with engines.running(daemon, models[0]) as engine:
        assert engine.generate() == (cold, WHOLE)
        move_to_ssd(daemon)
        assert wait_until(lambda: (result := engine.generate())[1] and result) == (cold, WHOLE)

    # This process has another hash seed, and names the same blocks.
    configure(models[0])
    keys = get_hash_str(PROMPT[:WHOLE], page_size=PAGE)
    with contextlib.closing(create_backend(host_pool(), {"uds": str(daemon.uds)})) as backend:
        digests = [digest_of(backend, key) for key in keys]
    assert daemon.client().match(digests) == PAGES

    move_to_ssd(daemon)
    damage(block_file(daemon, digests[5]))
    with engines.running(daemon, models[0]) as engine:
        assert engine.generate() == (cold, 5 * PAGE)
    client = daemon.client()
    wait_until(lambda: client.stats().pinned_bytes == 0, "the pins to end")


def test_packed_pages_give_what_plain_ones_give(engines, daemon, tmp_path):
    tiny_model(num_hidden_layers=16).save_pretrained(tmp_path)
    with engines.running(daemon, tmp_path, settings={"pack": True}, dtype="bfloat16") as engine:
        engine.compute(daemon)
        saved = engine.call("saved")
        assert saved["saved_kv_bytes"] > 1.28 * saved["saved_stored_bytes"] > 0
        hits = [engine.generate()]
    with engines.running(daemon, tmp_path, dtype="bfloat16") as engine:
        hits.append(engine.generate())
        engine.flush()
        daemon.client().clear()
        engine.compute(daemon)
        assert hits == [engine.generate()] * 2
        assert hits[0][1] == WHOLE


def test_salts_and_extra_keys_share_nothing(engines, daemon, models):
    variants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    with engines.running(daemon, models[0]) as engine:
        outputs = [engine.compute(daemon, **variant) for variant in variants]
        for variant, output in zip(variants, outputs, strict=True):
            assert engine.generate(**variant) == (output, WHOLE)
        assert daemon.client().clear(salt="a") == BLOCKS
        assert [engine.generate(**variant)[1] for variant in variants] == [WHOLE, 0, WHOLE, WHOLE]


def test_only_requests_that_are_known_to_be_safe_are_cached(engines, daemon, models):
    unlisted = [{"extra_key": "kvcached:off"}, {"return_indexer_topk": True}]
    with engines.running(daemon, models[0]) as engine:
        for fields in unlisted:
            engine.generate(tokens(WHOLE, seed=1), **fields)
        cold = engine.compute(daemon)
        for fields in unlisted:
            assert engine.generate(**fields) == (cold, 0)
        assert engine.generate(return_logprob=True, routing_key="a") == (cold, WHOLE)
        assert engine.call("state") == {"opt_out": 2, "return_indexer_topk": 2}
        assert daemon.client().stats().warm_blocks == BLOCKS

        # A chain is known by its first page, which a short prompt's answer completes.
        sampling = {"temperature": 0, "max_new_tokens": 3 * PAGE, "ignore_eos": True}
        answer = engine.call("generate", input_ids=PROMPT[:5], sampling_params=sampling)
        assert engine.generate(PROMPT[:5] + answer["output_ids"])[1] == 3 * PAGE

        engine.call("clear")
        assert engine.generate() == (cold, 0)
        assert engine.generate() == (cold, WHOLE)


def test_an_adapter_counts_and_so_do_its_weights(engines, daemon, models, tmp_path):
    lora = {"lora_paths": [f"tuned={tmp_path}"], "lora_backend": "torch_native"}
    save_adapter(tmp_path, seed=1)
    with engines.running(daemon, models[0], **lora) as engine:
        plain = engine.compute(daemon)
        tuned = engine.compute(daemon, lora_path="tuned")
    with engines.running(daemon, models[0], **lora) as engine:
        assert engine.generate(lora_path="tuned") == (tuned, WHOLE)
    save_adapter(tmp_path, seed=2)
    with engines.running(daemon, models[0], **lora) as engine:
        assert engine.compute(daemon, lora_path="tuned") not in (plain, tuned)


@pytest.mark.parametrize("way", ["disk", "session", "version"])
def test_nothing_is_loaded_or_saved_after_new_weights(engines, daemon, models, way):
    with engines.running(daemon, models[0]) as engine:
        old = engine.compute(daemon)
        assert engine.generate() == (old, WHOLE)
        engine.change_weights(way, models[1])
        new, loaded = engine.generate()
        assert new != old
        assert loaded == 0
        engine.generate(tokens(WHOLE, seed=1))
        assert engine.generate(tokens(WHOLE, seed=1))[1] == 0
        assert engine.call("state") == {"weights_changed": 3}
    assert daemon.client().stats().warm_blocks == BLOCKS


def test_an_absent_frozen_or_killed_daemon_costs_only_recomputes(engines, make_daemon, models):
    daemon = make_daemon(start=False)
    with engines.running(daemon, models[0], timeout=1) as engine:
        cold, loaded = engine.generate()
        assert loaded == 0
        daemon.start()
        wait_until(lambda: engine.generate() == (cold, WHOLE), "the daemon to be used")
        daemon.freeze()
        assert engine.generate()[0] == cold
        daemon.thaw()
        wait_until(lambda: engine.generate() == (cold, WHOLE), "the daemon to be used again")
        daemon.kill()
        assert engine.generate() == (cold, 0)


def test_ranks_agree_on_the_shorter_prefix(engines, daemon, models):
    with engines.running(daemon, models[0], tp_size=2) as engine:
        cold = engine.compute(daemon)
        assert engine.generate() == (cold, WHOLE)

    configure(models[0])
    key = get_hash_str(PROMPT[:WHOLE], page_size=PAGE)[7]
    settings, pool = {"uds": str(daemon.uds)}, host_pool(head_num=1)
    with contextlib.closing(create_backend(pool, settings, tp_size=2, tp_rank=1)) as second_rank:
        digest = digest_of(second_rank, key, shard=1)
    move_to_ssd(daemon)
    damage(block_file(daemon, digest))
    with engines.running(daemon, models[0], tp_size=2) as engine:
        assert engine.generate() == (cold, 7 * PAGE)
