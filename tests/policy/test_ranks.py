"""An engine's ranks each bring a chain, which must not cost a policy its judgement."""

import random
from itertools import takewhile

from bench import workloads
from kvcached import Scope
from kvcached.abc import Use
from kvcached.core.admission import Admission, Put
from kvcached.core.eviction.spilling import Spiller
from kvcached.core.store import Limits, Store
from kvcached.policies.learned import LearnedPolicy

_ROW_BYTES = 32768


def hit_ratio(trace, ranks):
    """Requests come so fast that the evictor's ticks play no part."""
    store = Store(Limits(trace.unique_blocks * _ROW_BYTES // 8, gpu_blocks=0), LearnedPolicy)
    admission, spiller = Admission(store), Spiller(store)
    scopes = [Scope(model="m", dtype="", block_size=1, rank=str(n)) for n in range(ranks)]
    now, dice, hits = 100.0, random.Random(0), 0

    def held(chain):
        return list(takewhile(bool, (store.catalog.find(digest, 0) for digest in chain)))

    for request in trace.requests:
        now += 0.003
        chains = {scope: scope.digests(request.blocks) for scope in scopes}
        for chain in chains.values():
            store.record_use(Use.MATCH, held(chain), len(chain) - len(held(chain)), now)
        hits += (hit := min(len(held(chain)) for chain in chains.values()))
        for scope in dice.sample(scopes, ranks):
            now, chain = now + 0.003 / ranks, chains[scope]
            store.record_use(Use.GET, held(chain[:hit]), 0, now)
            sizes = [_ROW_BYTES // ranks] * (len(chain) - hit)
            put = Put(scope, chain[hit:], sizes, int(now * 1e9), parent=[None, *chain][hit])
            admission.commit(put, admission.reserve(put, now), [0] * len(sizes), now)
            while excess := spiller.demand(0.9 * store.limits.ram_bytes)[0]:
                spiller.step(now, excess, 0, None)
    return hits / trace.total_blocks


def test_eight_ranks_hit_as_often_as_one():
    trace = workloads.chat(2000)
    assert hit_ratio(trace, 8) > hit_ratio(trace, 1) - 0.02 > 0.3
