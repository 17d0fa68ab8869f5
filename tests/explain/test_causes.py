"""One planted miss of each cause."""

import random
import time

from kvcached import Scope
from kvcached.services.explain.losses import LossTable
from kvcached.stats import Loss
from tests.cluster.helpers import join
from tests.explain.conftest import BLOCK, Engine, prompt, records
from tests.support import wait_until


def test_a_new_prompt_is_never_seen_even_if_its_save_overtakes_its_report(node):
    engine = Engine(node, ranks=2)
    assert engine.ask(prompt(10), saves=True)["cause"] == "never_seen"
    record = engine.ask([*prompt(10), 7])
    assert (record["cause"], record["tiers"]) == ("", {"ram": 32})
    assert engine.ask(prompt(10, blocks=9))["cause"] == "never_seen"


def test_another_scope_is_named_by_its_fields_among_many_salts(node):
    Engine(node, revision="old").save(prompt(11))
    record = Engine(node, revision="new", block_size=8).ask(prompt(11))
    assert (record["cause"], record["fields"]) == ("other_scope", ["block_size", "revision"])
    assert "revision is 'old' there, 'new' here" in record["detail"]

    engine = Engine(node, model="salted", salt="secret-a")
    for salt in range(100):
        scope = Scope(model="salted", dtype="float16", block_size=4, salt=salt)
        engine.cache.put(scope, scope.digests([1] * 4), [BLOCK])
    engine.ask(prompt(12), saves=True)
    other = Engine(node, model="salted", salt="secret-b")
    other.save(prompt(12, blocks=3))
    record = other.ask(prompt(12))
    assert (record["cause"], record["fields"]) == ("other_scope", ["salt"])
    assert "secret" not in str(record)
    assert other.ask([*prompt(12, blocks=3), 5, 5, 5, 5])["cause"] == "never_seen"
    engine.cache.clear("salted")


def test_an_engines_own_keys_find_another_scope(node):
    engine, (old, new) = Engine(node), (Scope(model="k", dtype=d, block_size=4) for d in "ab")
    engine.cache.put(old, [old.key_digest("key")], [BLOCK])
    engine.cache.report_request("keyed", [(new, [new.key_digest("key")])], tokens=4, keys=["key"])
    engine.cache.stats()
    assert records(node, id="eyed")[0]["fields"] == ["dtype"]


def test_what_one_rank_lacks_is_not_blamed_on_a_scope(node):
    Engine(node, model="half").save(prompt(13))
    engine = Engine(node, model="half", ranks=2)
    assert engine.ask(prompt(13))["cause"] == "incomplete"
    engine.save(prompt(13))
    assert engine.ask(prompt(13), loaded_tokens=8)["cause"] == "load_failed"
    record = engine.ask(prompt(14), reason="not_cacheable", detail="adapter")
    assert (record["cause"], record["detail"]) == ("not_cacheable", "adapter")
    engine.cache.clear("half")
    assert engine.ask(prompt(13))["cause"] == "cleared"


def test_an_evicted_prompt_says_how_long_ago_and_an_old_one_expires(make_daemon):
    daemon = make_daemon(ram_gib=1 / 1024, ssd_gib=0)
    engine = Engine(daemon)
    engine.save(prompt(1))
    began = time.monotonic()
    for number in range(2, 12):
        engine.save(prompt(number, blocks=64))
    time.sleep(0.1)
    record = engine.ask(prompt(1))
    assert record["cause"] == "evicted"
    assert 0.09 < record["lost_seconds_ago"] < time.monotonic() - began
    assert engine.ask(prompt(1), own=12)["cause"] == "evicted"
    assert engine.ask(prompt(50, blocks=300), saves=True)["cause"] == "never_seen"
    assert engine.ask(prompt(50, blocks=300))["cause"] == "evicted"

    daemon.restart(max_age_secs=1)
    engine.save(prompt(1))
    wait_until(lambda: engine.cache.stats().expired == 8, "the blocks to expire")
    assert engine.ask(prompt(1))["cause"] == "expired"


def test_tiers_are_those_at_the_lookup_and_a_slow_or_damaged_one_is_named(make_daemon):
    ours, theirs = daemons = [make_daemon(start=False) for _ in range(2)]
    join(daemons)
    engine, tokens = Engine(ours), prompt(1, blocks=10)
    for each in (tokens[:20], prompt(2), prompt(3)):
        engine.save(each)
    engine.cache.flush()
    ours.restart()
    Engine(theirs, revision="other").save(prompt(4))
    Engine(theirs).save(tokens)
    wait_until(lambda: engine.cache.match(engine.chains(tokens)[0][1]) == 10, "the peer's listing")
    engine.ask(tokens[:8])
    assert engine.ask(tokens, own=4)["tiers"] == {"ram": 4, "ssd": 12, "remote": 20}
    assert engine.ask(tokens)["tiers"] == {"ram": 40}
    assert engine.ask(prompt(4))["fields"] == ["revision"]
    assert engine.ask(prompt(2), rate=1e14, weighs=True)["cause"] == "too_slow"

    for file in ours.ssd_dir.rglob("*.kvb"):
        file.write_bytes(b"")
    assert engine.cache.get(engine.chains(prompt(3))[0][1][:1]) == [None]
    assert engine.ask(prompt(3))["cause"] == "damaged"


def test_the_table_of_losses_keeps_the_recent_and_invents_none():
    table, rng = LossTable(1024), random.Random(0)
    batches = [[rng.randbytes(32) for _ in range(500)] for _ in range(100)]
    for second, batch in enumerate(batches):
        table.add(b"".join(batch), Loss.SSD_FULL, second)
    for second in (98, 99):
        found = [losses[0] for losses in table.find(batches[second]) if losses]
        assert len(found) >= 495
        assert all(kind is Loss.SSD_FULL and abs(when - second) < 0.01 for kind, when in found)
    assert not any(table.find(batches[0] + [rng.randbytes(32) for _ in range(500)]))
