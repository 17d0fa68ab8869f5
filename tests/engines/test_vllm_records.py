"""What the daemon hears of each request: the tokens that it saved, and why it saved no more."""

import socket

import pytest

from kvcached import Client
from kvcached.tools.control import Control
from kvcached.wire import local
from tests.connectors.models import tokens
from tests.engines.vllm_engine import BLOCK, damage, running_engine
from tests.engines.vllm_kinds import KINDS
from tests.support import wait_until

pytestmark = pytest.mark.timeout(900)
UNSAVED = {"extra_args": {"kv_transfer_params": {"max_offload_tokens": 0}}}


def records(daemon):
    with Control([daemon.uds]) as control:
        return control.ask(local.GetRequests(limit=local.MAX_RECORDS))["requests"]


def record_of(engine, daemon, prompt, **options):
    count = len(records(daemon))
    engine.run(prompt, 2, **options)
    wait_until(lambda: len(records(daemon)) > count, "the record")
    newest, *others = records(daemon)
    assert len(others) == count
    return newest


def restart(engine, daemon, **changes):
    daemon.restart(**changes)
    probe = tokens(40, seed=99)
    wait_until(lambda: engine.forget() or (engine.run(probe, 2) and engine.loaded), "a hit")
    engine.half._link.client.stats()  # sends the reports that wait


@pytest.mark.parametrize("ranks", [1, 2])
def test_tokens_saved_equal_vllm_s_own_count(llama, daemon, ranks):
    options = {
        "tensor_parallel_size": ranks,
        "enable_prefix_caching": True,
        "num_gpu_blocks_override": 17,
    }
    extra = {"engine_name": "chat-0", "model": "tiny", "tenant": "team-a"}
    with running_engine(llama, daemon, extra, **options) as engine:
        prompt = tokens(300)
        engine.run(prompt)
        engine.run(prompt)  # The engine holds all of it,
        engine.run(tokens(350, seed=1))
        engine.run(prompt + tokens(50, seed=2))  # its head,
        assert 0 < engine.loaded < ranks * 300 // BLOCK
        assert engine.llm.reset_prefix_cache()
        engine.run(prompt, sampling={"n": 3, "temperature": 1})  # and none.
        # These two do not fit together, and the one that is preempted loads again.
        engine.run_all([tokens(200, seed) for seed in (3, 4)], new_tokens=100)
        assert engine.preempted
        requests = 4 + 3 + 2

        wait_until(lambda: len(records(daemon)) >= requests, "the records")
        stats = daemon.client(timeout=60).stats()
        theirs = {
            source: engine.counter("prompt_tokens_by_source", source=source)
            for source in ("external_kv_transfer", "local_cache_hit", "local_compute")
        }
        print(f"with {ranks} ranks vLLM counts {theirs}, and {stats.tokens_saved} were saved")
        assert all(theirs.values())
        assert [stats.tokens_saved, stats.engine_tokens, stats.miss_tokens] == [*theirs.values()]
        assert (stats.hit_tokens, stats.requests) == (stats.tokens_saved, requests)
        labels = {(each["engine"], each["model"], each["tenant"]) for each in records(daemon)}
        assert labels == {("chat-0", "tiny", "team-a")}
        assert stats.engines == 1

        engine.run(prompt)
        seconds = engine.loaded / ranks * BLOCK / engine.half._rate.engine_tokens_per_sec
        wait_until(lambda: len(records(daemon)) > requests, "the record")
        added = daemon.client().stats().prefill_seconds_saved - stats.prefill_seconds_saved
        assert added == pytest.approx(seconds) and seconds > 0

        if ranks == 2:
            chain, scope = engine.digests(prompt), engine.half.scopes[0]
            blocks = daemon.client(timeout=60).get(chain)
            restart(engine, daemon, kill=True)
            daemon.client(timeout=60).put(scope, chain, blocks, layers=2)
            assert record_of(engine, daemon, prompt)["cause"] == "incomplete"


def test_one_planted_miss_of_each_cause_is_named(llama, daemon, monkeypatch):
    with running_engine(llama, daemon) as engine:

        def why(prompt, **options):
            record = record_of(engine, daemon, prompt, **options)
            return record["cause"], record["loaded_tokens"]

        prompt = tokens(200)
        assert why(prompt) == ("never_seen", 0)
        record = record_of(engine, daemon, prompt)
        assert (record["cause"], record["tiers"]) == ("", {"ram": 192})
        assert record["engine"] == socket.gethostname()[: local.MAX_NAME]
        assert why(prompt + tokens(60, seed=1)) == ("never_seen", 192)

        record = record_of(engine, daemon, prompt, cache_salt="team-a")
        assert (record["cause"], record["fields"]) == ("other_scope", ["salt"])
        daemon.client(timeout=60).clear(salt="team-a")
        assert why(prompt, cache_salt="team-a") == ("cleared", 0)

        for detail, arguments in [
            ("extra_args", {"steer": 1}),
            ("max_load_tokens", {"kv_transfer_params": {"max_load_tokens": 64}}),
        ]:
            record = record_of(engine, daemon, prompt, sampling={"extra_args": arguments})
            assert (record["cause"], record["detail"]) == ("not_cacheable", detail)

        # One that is aborted before it runs has a record too, and counts no token.
        count = len(records(daemon))
        engine.add(prompt, "impatient")
        engine.llm.llm_engine.abort_request(["impatient"])
        wait_until(lambda: len(records(daemon)) > count, "the record")
        assert "impatient" in records(daemon)[0]["id"] and not records(daemon)[0]["tokens"]

        engine.run(other := tokens(200, seed=50), 2)
        damage(daemon, engine.digests(prompt)[3])
        restart(engine, daemon)
        # This also shows the daemon how fast its SSD is.
        assert record_of(engine, daemon, other)["tiers"] == {"ssd": 192}
        with monkeypatch.context() as patch:
            patch.setattr(engine.half._rate, "tokens_per_sec", 1e14)
            assert why(prompt, sampling=UNSAVED) == ("too_slow", 0)
        with monkeypatch.context() as patch:
            patch.setattr(Client, "prefetch", lambda *_: None)  # or it may find the damage first
            record = record_of(engine, daemon, prompt, sampling=UNSAVED)
            assert (record["cause"], record["loaded_tokens"]) == ("load_failed", 96)
            assert record["matched_tokens"] == 192
        assert why(prompt) == ("damaged", 96)

        daemon.kill()
        engine.run(prompt)
        daemon.configure(ram_gib=1 / 1024, ssd_gib=0)
        daemon.start()
        wait_until(lambda: records(daemon), "the record that waited")
        assert [each["cause"] for each in records(daemon)] == ["daemon_away"]

        restart(engine, daemon)
        for seed in range(12):
            engine.run(tokens(200, seed), 2)
        engine.half._link.client.stats()
        record = record_of(engine, daemon, prompt)
        assert record["cause"] == "evicted" and record["lost_seconds_ago"] > 0

        restart(engine, daemon, max_age_secs=3)
        engine.run(prompt)
        client = daemon.client(timeout=60)
        wait_until(lambda: not any(client.locate(engine.digests(prompt))), "the blocks to expire")
        assert why(prompt) == ("expired", 0)


def test_with_windows_a_miss_is_blamed_on_what_ended_the_hit(daemon, tmp_path, monkeypatch):
    with running_engine(KINDS["Gemma 3"].save(tmp_path), daemon) as engine:
        prompt = tokens(400)
        assert record_of(engine, daemon, prompt)["cause"] == "never_seen"
        record = record_of(engine, daemon, prompt)
        assert (record["cause"], record["loaded_tokens"]) == ("", 384)
        # Full attention is there, and no window was kept at that length.
        assert record_of(engine, daemon, prompt[:200], sampling=UNSAVED)["cause"] == "incomplete"

        daemon.client(timeout=60).flush()
        restart(engine, daemon)
        daemon.client(timeout=60).get(engine.digests(prompt)[:6])
        monkeypatch.setattr(engine.half._rate, "tokens_per_sec", 1e14)
        assert record_of(engine, daemon, prompt)["cause"] == "too_slow"


def test_an_engine_that_runs_uncached_says_why(llama, daemon):
    scheduler = "vllm.v1.core.sched.scheduler.Scheduler"
    with running_engine(llama, daemon, scheduler_cls=scheduler) as engine:
        record = record_of(engine, daemon, tokens(200))
        assert record["cause"] == "not_cacheable"
        assert (record["detail"], record["tokens"]) == ("scheduler_config.scheduler_cls", 200)
