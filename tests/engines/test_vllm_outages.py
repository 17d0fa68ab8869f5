import logging
import threading

from kvcached import Client
from kvcached.connectors._shared.pages import Pages
from tests.connectors.models import tokens
from tests.engines.vllm_engine import Gate, damage, running_engine
from tests.engines.vllm_support import transfer_config
from tests.support import wait_until

PROMPT = tokens(200)
TIMEOUT = 3


def test_a_daemon_that_is_absent_killed_or_frozen_costs_only_recomputes(
    llama, make_daemon, our_log
):
    daemon = make_daemon(start=False)

    def survive(engine):
        assert engine.run(PROMPT).matches(cold)
        wait_until(lambda: engine.run(PROMPT) and not engine.half._link.up)
        skipped = engine.counter("kvcached_skipped_blocks")
        for _ in range(3):
            assert engine.run(PROMPT).matches(cold)
            assert not engine.loaded and not engine.failed and not engine.half._link.up
        assert engine.counter("kvcached_skipped_blocks") == skipped + 3 * 6
        assert engine.counter("kvcached_connected", process="scheduler") == 0
        (warning,) = our_log(logging.WARNING)
        assert "unavailable" in warning

    with running_engine(llama, daemon, {"timeout": TIMEOUT}) as engine:
        cold = engine.run(PROMPT)
        survive(engine)
        daemon.start()
        for trouble, cure in [(daemon.kill, daemon.start), (daemon.freeze, daemon.thaw)]:
            engine.wait_for_hits(PROMPT)
            assert engine.counter("kvcached_connected") == 2
            assert "kvcached is back" in our_log(logging.INFO)
            trouble()
            survive(engine)
            cure()
        engine.wait_for_hits(PROMPT)


def test_inside_a_multi_connector(llama, daemon, monkeypatch):
    other = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    ours = transfer_config(daemon.uds, timeout=30, skip_slow_loads=False)
    config = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [ours, other]},
    }
    with running_engine(llama, daemon, kv_transfer_config=config) as engine:
        sibling = engine.scheduler.connector.sub_connectors[1]
        monkeypatch.setattr(sibling, "get_num_new_matched_tokens", lambda *_: (0, False))
        cold = engine.run(PROMPT)
        assert engine.run(PROMPT).matches(cold)
        assert engine.loaded == 6

        damage(daemon, engine.digests(PROMPT)[3])
        engine.wait_for_hits(tokens(40, seed=1))
        monkeypatch.setattr(Client, "prefetch", lambda *_: None)
        assert engine.run(PROMPT).matches(cold)
        assert (engine.loaded, engine.failed) == (3, 3)

        # The other connector fills pages with KV of its own making.
        foreign = tokens(200, seed=2)
        monkeypatch.undo()
        engine.run(foreign)
        assert daemon.client().get(engine.digests(foreign)) == [None] * 6
        assert engine.uncached("provenance") == 1


def test_an_engine_shuts_down_during_a_load(llama, daemon, monkeypatch):
    with running_engine(llama, daemon) as engine:
        engine.run(PROMPT)
        gate = Gate(monkeypatch, Pages, "write")
        engine.add(PROMPT)
        engine.step_until(gate.reached.is_set)
        threading.Timer(0.3, gate.open.set).start()
    assert gate.open.is_set()  # Its pages outlived the copy.
    names = {thread.name.split("_")[0] for thread in threading.enumerate()}
    assert not names & {"kvcached-load", "kvcached-save", "kvcached-lookup", "kvcached-gpu"}
    wait_until(lambda: daemon.client().stats().pinned_bytes == 0, "pins to be released")
