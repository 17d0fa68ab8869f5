"""Chains of blocks, and their files under a real daemon."""

import contextlib
import random

from kvcached import Scope
from tests.support import wait_until

MIB = 1 << 20
SCOPE = Scope(model="disk", dtype="uint8", block_size=1)


def chain(seed, count=4, size=100_003):
    dice = random.Random(seed)
    return SCOPE.digests([seed] * count), [dice.randbytes(size) for _ in range(count)]


def save(daemon, digests, blocks):
    with daemon.client() as cache:
        assert cache.put(SCOPE, digests, blocks) == len(blocks)
        cache.flush()


def file_of(daemon, digest):
    return daemon.ssd_dir / f"{digest.hex()[:16]}-0.kvb"


def bytes_on_disk(daemon):
    total = 0
    for path in list(daemon.ssd_dir.glob("*.kvb")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def await_state(cache, state):
    wait_until(lambda: cache.stats().ssd_state == state, f"the SSD to be {state}")
    return cache.stats()
