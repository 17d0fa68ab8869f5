"""Puts into an arena on two nodes, which are made up here. `make test-numa` has real ones."""

import sys

from kvcached.client import writing
from tests.local.blocks import MIB, chain

ON_TWO_NODES = """
import runpy
from kvcached.backends import numa
node = numa.nodes()[0]
numa.nodes = lambda: [node._replace(number=0), node._replace(number=1)]
runpy.run_module("kvcached", run_name="__main__")
"""


def test_a_put_takes_room_on_its_own_node_and_then_on_the_other(make_daemon, monkeypatch):
    command = [sys.executable, "-c", ON_TWO_NODES, "serve"]
    cache = make_daemon(command=command, ssd_gib=0, ram_gib=80 / 1024).client(timeout=60)

    def nodes_of_put(node, count):
        monkeypatch.setattr(writing, "current_numa_node", lambda: node)
        scope, digests, blocks = chain(f"{node}-{count}", count, MIB)
        assert cache.put(scope, digests, blocks) == count
        with cache.view(digests) as views:
            assert views == blocks
            arena = cache._link.latest.mapping.arena
            starts = {bytes(arena[at : at + 32]): at for at in range(0, len(arena), MIB)}
        return [starts[block[:32]] // (40 * MIB) for block in blocks]

    assert nodes_of_put(1, 30) == [1] * 30
    assert nodes_of_put(0, 3) == [0] * 3
    assert nodes_of_put(1, 12) == [1] * 10 + [0] * 2
    assert cache.stats().dropped == 0
