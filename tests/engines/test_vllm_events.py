"""KV events: what RAM and the SSD hold and drop, under vLLM's own hashes."""

import pytest
from vllm.lora.request import LoRARequest

from kvcached.connectors.vllm import _events
from tests.connectors.models import tokens
from tests.engines.vllm_engine import running_engine, write_adapter
from tests.engines.vllm_kinds import KINDS
from tests.engines.vllm_subscriber import Subscriber
from tests.support import wait_until

pytestmark = pytest.mark.timeout(600)
NONE = set()


@pytest.fixture
def router():
    with Subscriber() as subscriber:
        yield subscriber


def test_routers_follow_the_daemon_while_the_engine_is_idle(
    llama, daemon, router, tmp_path, monkeypatch
):
    monkeypatch.setattr(_events, "_AWAY_SECONDS", 0.3)
    options = {"enable_prefix_caching": True, "enable_lora": True, "max_lora_rank": 8}
    with running_engine(llama, daemon, kv_events_config=router.config, **options) as engine:
        router.join(engine)
        adapter = LoRARequest("style", 1, write_adapter(tmp_path / "adapter", 1))
        engine.run(tokens(100), new_tokens=40)
        engine.run(tokens(100), cache_salt="team-a")
        engine.run(tokens(100), lora=adapter)
        wait_until(lambda: len(router.held("GPU")) == 4 + 3 + 3, "vLLM's own events")
        blocks = router.held("GPU")
        router.expect(CPU=blocks, STORAGE=NONE)

        daemon.client(timeout=60).flush()
        router.expect(CPU=blocks, STORAGE=blocks)
        assert router.described["CPU"] == router.described["STORAGE"] == router.described["GPU"]

        daemon.kill()
        router.expect(CPU=NONE, STORAGE=NONE)
        daemon.start()
        router.expect(CPU=NONE, STORAGE=blocks)

        # vLLM tells routers to forget every tier.
        assert engine.llm.reset_prefix_cache()
        engine.run(tokens(5))
        router.expect(GPU=NONE, STORAGE=blocks)

        daemon.client(timeout=60).clear(salt="team-a")
        wait_until(lambda: len(router.held("STORAGE")) == 4 + 3, "the removal")
        gone = [router.described["STORAGE"][block] for block in blocks - router.held("STORAGE")]
        assert {each["keys"] for each in gone} == {("team-a",), None}

        engine.llm.collective_rpc(lambda worker: next(worker.get_model().parameters()).data.add_(1))
        engine.run(tokens(5))
        router.expect(CPU=NONE, STORAGE=NONE)


@pytest.mark.parametrize("name", ["Gemma 3", "Granite"])
def test_each_group_s_blocks_are_told_as_vllm_tells_them(name, daemon, router, tmp_path):
    kind = KINDS[name]
    options = kind.options | {"enable_prefix_caching": True, "kv_events_config": router.config}
    with running_engine(kind.save(tmp_path), daemon, **options) as engine:
        router.join(engine)
        engine.run(tokens(300), new_tokens=1)
        groups = set(range(len(engine.scheduler.kv_cache_config.kv_cache_groups)))
        stored = daemon.client(timeout=60).stats().warm_blocks
        wait_until(lambda: len(router.held("CPU")) == stored, "the events")
        blocks = router.held("CPU")
        assert {group for group, _ in blocks} == groups and len(groups) > 1
        assert blocks <= router.held("GPU")
        ours, theirs = router.described["CPU"], router.described["GPU"]
        assert theirs and all(ours[block] == theirs[block] for block in blocks & theirs.keys())

        daemon.client(timeout=60).clear()
        router.expect(CPU=NONE)


def test_an_engine_tells_of_the_blocks_that_it_finds_in_the_daemon(llama, daemon, router):
    with running_engine(llama, daemon) as earlier:
        earlier.run(tokens(100))
    with running_engine(llama, daemon, kv_events_config=router.config) as engine:
        router.join(engine)
        engine.run(tokens(100))
        assert engine.loaded == 3
        wait_until(lambda: len(router.held("CPU")) == 3, "the events")
