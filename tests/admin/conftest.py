import pytest

from kvcached import Scope
from tests.local.blocks import content
from tests.support import Daemon, wait_until

HOSTILE = '<img src=x onerror="document.title=1">\x1b[31m"\n'
HOSTILE_NAME = '<img src=x>"\\'


@pytest.fixture(scope="module")
def used():
    """A daemon that has served 5 blocks from RAM, 3 from the SSD and 2 from a peer, missing 1."""
    scope = Scope(model=HOSTILE, dtype="float16", block_size=16)
    digests = scope.digests(range(8 * 16))
    blocks = [content(digest, 4096) for digest in digests]
    with (
        Daemon() as peer,
        Daemon(plugins={"files": {"direct_io": False}}) as daemon,
    ):
        cache = daemon.client(timeout=30)
        cache.put(scope, digests[:3], blocks[:3])
        cache.flush()
        daemon.restart(cluster={"peers": [peer.quic_listen]})
        cache.put(scope, digests[3:5], blocks[3:5], parent=digests[2])
        peer.client(timeout=30).put(scope, digests[:7], blocks[:7])
        wait_until(lambda: cache.match(digests) == 7, "the peer's listing")
        assert cache.get(digests[:3]) == blocks[:3]
        assert cache.get(digests[:5]) == blocks[:5]
        assert cache.get(digests[5:7]) == blocks[5:7]
        assert cache.get(digests[7:]) == [None]
        cache.stats()
        engine = daemon.client(timeout=30, engine=HOSTILE_NAME)
        engine.report_request(
            HOSTILE,
            [(Scope(model=HOSTILE, dtype="float16", block_size=16, tenant=HOSTILE), [])],
            tokens=160,
            engine_tokens=20,
            loaded_tokens=100,
            prefill_tokens_per_sec=50,
            reason="not_cacheable",
            detail=HOSTILE,
        )
        engine.stats()
        yield daemon
