"""A load from a lower tier goes on while the engine copies what has come so far."""

import pytest

from kvcached.client import runs
from tests.cluster.helpers import PATIENT_MS, chain, join
from tests.disk.helpers import MIB
from tests.support import wait_until

COUNT, HEAD = 48, 16


@pytest.mark.parametrize("tier", ["ssd", "peer"])
def test_blocks_arrive_during_each_copy(make_daemon, tier):
    prompt, settings = chain("long", COUNT, MIB), {"ram_gib": 0.25, "peer_timeout_ms": PATIENT_MS}
    if tier == "ssd":
        daemon = make_daemon(**settings)
        prompt.put(cache := daemon.client())
        cache.flush()
        cache = daemon.restart(kill=True).client(timeout=60)
    else:
        holder, cache = join([make_daemon(start=False, **settings) for _ in range(2)])
        prompt.put(holder).seen_by(cache)
    assert cache.get(prompt.digests[:HEAD]) == prompt.blocks[:HEAD]
    session, copied = runs.session_of(cache), []

    def copy(start, offsets, sizes):
        copied.extend(bytes(session.mapping.arena[at : at + MIB]) for at in offsets)
        # Nothing asks for more until this returns.
        wait_until(lambda: cache.stats().warm_blocks > min(len(copied), COUNT - 1), "more blocks")
        return len(sizes)

    runs.read(session, prompt.digests, range(MIB, MIB + 1), 1024, copy, [], lambda: True)
    assert copied == prompt.blocks
