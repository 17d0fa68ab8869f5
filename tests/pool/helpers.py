import json
from typing import NamedTuple

from kvcached import Client
from tests.cluster.helpers import chain
from tests.support import Daemon, run_cli, wait_until

BLOCK = 16384
CHAIN_BLOCKS = 8


def gib(blocks):
    return blocks * BLOCK / 2**30


def chains(name, count):
    return [chain(f"{name}{number}", CHAIN_BLOCKS, BLOCK) for number in range(count)]


class Node(NamedTuple):
    daemon: Daemon
    cache: Client

    def own_blocks(self):
        stats = self.cache.stats()
        return (stats.ram_used_bytes - stats.guest_bytes) // BLOCK

    def put(self, some):
        for each in some:
            each.put(self.cache)
        return some

    def lodge(self, some, own_limit=218):
        """Put no faster than the node lodges, which a burst would outrun."""

        def has_caught_up():
            stats = self.cache.stats()
            own = (stats.ram_used_bytes - stats.guest_bytes) // BLOCK
            settled = stats.bytes_lodged // BLOCK + stats.spills + stats.dropped
            return own <= own_limit and stats.puts - own - settled <= CHAIN_BLOCKS

        for each in some:
            each.put(self.cache)
            wait_until(has_caught_up, "victims to be lodged")
        return some

    def holds(self, some):
        """Whether its own RAM or SSD has every block."""
        return all(all(self.cache.locate(each.digests)) for each in some)

    def reads(self, some):
        return all(self.cache.get(each.seen_by(self.cache).digests) == each.blocks for each in some)

    def drain(self, *options):
        result = run_cli("drain", "--config", self.daemon.config_path, "--json", *options)
        assert result.stdout, result.stderr
        return result.returncode, json.loads(result.stdout)
