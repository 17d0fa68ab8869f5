import time

import pytest

from kvcached import Scope
from kvcached.tools.control import Control
from kvcached.wire import local
from tests.support import Daemon

BLOCK = bytes(4096)


class Engine:
    """Uses the client as a connector does, with blocks of 4 tokens."""

    def __init__(self, daemon, name="engine-0", ranks=1, **fields):
        self.daemon = daemon
        self.cache = daemon.client(timeout=30, engine=name)
        fields = {"model": "m", "dtype": "float16", "block_size": 4, **fields}
        self.scopes = [Scope(**fields, rank=rank) for rank in range(ranks)]

    def chains(self, tokens):
        return [(scope, scope.digests(tokens)) for scope in self.scopes]

    def save(self, tokens, block=BLOCK):
        for scope, digests in self.chains(tokens):
            self.cache.put(scope, digests, [block] * len(digests))

    def ask(self, tokens, *, own=0, saves=False, rate=None, weighs=False, **more):
        """The request's record. With `saves`, its blocks are stored before it is reported."""
        chains, began = self.chains(tokens), time.monotonic()
        weighing = rate if weighs else None
        count = min(self.cache.match(each, prefill_tokens_per_sec=weighing) for _, each in chains)
        for _, digests in chains:
            assert None not in self.cache.get(digests[own // 4 : count])
        if saves:
            self.save(tokens)
        given = {"matched_tokens": 4 * count, "loaded_tokens": max(4 * count - own, 0), **more}
        self.cache.report_request(
            "id",
            chains,
            tokens=len(tokens),
            engine_tokens=own,
            looked_up_at=began,
            prefill_tokens_per_sec=rate,
            token_ids=tokens,
            **given,
        )
        self.cache.stats()
        return records(self.daemon, limit=1)[0]


def records(daemon, **filters):
    with Control([daemon.uds]) as control:
        return control.ask(local.GetRequests(**filters))["requests"]


def prompt(first, blocks=8):
    return list(range(1000 * first, 1000 * first + 4 * blocks))


@pytest.fixture(scope="package")
def node():
    """Shared, so each test uses its own models or prompts."""
    with Daemon() as daemon:
        yield daemon
