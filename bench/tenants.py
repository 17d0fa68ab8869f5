"""A quiet tenant within its share beside a flood, in a real daemon.

Each case runs twice: without `[kv.tenants]`, which shows what the flood would take and how full the
tiers get, and with a reservation. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.figures import GIB, KIB, MIB, Row
from kvcached import Client, Scope
from tests.support import Daemon

_BLOCK = memoryview(os.urandom(256 * KIB))
_PROMPT_BLOCKS = 16
_PROMPT_BYTES = _PROMPT_BLOCKS * len(_BLOCK)
_RESERVED, _QUIET_SHARE = 0.3, 0.25
_FLOOD_TIMES = 4
"""The flood goes on until the last tier has taken this many times its size."""
_MIN_USE = 0.95
"""The evictor overshoots by 2%, and the flood gets what is left of that."""
_REST_SECONDS = 1.5


class Tenant:
    def __init__(self, cache: Client, name: str) -> None:
        self._cache = cache
        self._scope = Scope(model="bench", dtype="uint8", block_size=1, tenant=name)
        self.prompts: list[list[bytes]] = []

    def put(self) -> None:
        self.prompts.append(prompt := self._scope.digests([len(self.prompts)] * _PROMPT_BLOCKS))
        self._cache.put(self._scope, prompt, [_BLOCK] * _PROMPT_BLOCKS)

    def lost_bytes(self) -> int:
        """What does not come back as it was put."""
        found = (block for prompt in self.prompts for block in self._cache.get(prompt))
        return sum(block != _BLOCK for block in found) * len(_BLOCK)


class Outcome(NamedTuple):
    quiet_bytes: int
    quiet_lost_bytes: int
    others_bytes: dict[str, int]
    """What each tier holds, less what a configured quiet tenant holds there."""
    used_bytes: dict[str, int]
    dropped_share: float


def run(folder: Path, policy: str, ram_bytes: int, ssd_bytes: int, tenants: object) -> Outcome:
    """The quiet tenant puts among the flood's first prompts, and then stays away."""
    sizes = {"ram_gib": ram_bytes / GIB, "ssd_gib": ssd_bytes / GIB}
    last_bytes = ssd_bytes or ram_bytes
    with Daemon(parent_dir=folder, policy=policy, tenants=tenants, **sizes) as daemon:
        cache = daemon.client(timeout=60)
        quiet, flood = Tenant(cache, "quiet"), Tenant(cache, "flood")
        for _ in range(int(_QUIET_SHARE * last_bytes / _PROMPT_BYTES)):
            quiet.put()
            for _ in range(8):
                flood.put()
        while True:
            stats = cache.stats()
            if (stats.bytes_written if ssd_bytes else stats.bytes_put) > _FLOOD_TIMES * last_bytes:
                break
            for _ in range(8):
                flood.put()
        time.sleep(_REST_SECONDS)
        stats = cache.stats()
        used = {"RAM": stats.ram_used_bytes, "SSD": stats.ssd_used_bytes}
        own = stats.tenants.get("quiet", {})
        others = {tier: used[tier] - own.get(f"{tier.lower()}_used_bytes", 0) for tier in used}
        dropped = stats.lost_bytes["ssd_too_slow"]
        put_bytes = len(quiet.prompts) * _PROMPT_BYTES
        return Outcome(put_bytes, quiet.lost_bytes(), others, used, dropped / stats.bytes_put)


def rows(folder: Path, policy: str, ram_bytes: int, ssd_bytes: int) -> Iterator[Row]:
    plain = run(folder, policy, ram_bytes, ssd_bytes, None)
    fair = run(folder, policy, ram_bytes, ssd_bytes, {"quiet": {"reserved": _RESERVED}})
    what = f"{policy}, {'RAM and SSD' if ssd_bytes else 'RAM alone'}"
    figure = (
        f"{fair.quiet_lost_bytes / MIB:.0f} of {fair.quiet_bytes / MIB:.0f} MiB, against "
        f"{plain.quiet_lost_bytes / MIB:.0f} with no reservation"
    )
    if ssd_bytes:
        figure += f"; {fair.dropped_share:.0%} of all bytes put outran the disk"
    yield Row(f"{what}: the quiet tenant lost", figure, "nothing", not fair.quiet_lost_bytes)
    for tier in ("RAM", "SSD") if ssd_bytes else ("RAM",):
        quiet_bytes = fair.used_bytes[tier] - fair.others_bytes[tier]
        share = fair.others_bytes[tier] / (plain.used_bytes[tier] - quiet_bytes)
        figure = f"{fair.others_bytes[tier] / MIB:.0f} MiB, {share:.1%} of the rest"
        yield Row(f"{what}: the flood holds in {tier}", figure, "all of it", share >= _MIN_USE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--policies", nargs="+", default=["lru", "learned"])
    parser.add_argument("--ram-mib", type=int, default=128)
    parser.add_argument("--ssd-mib", type=int, default=640)
    arguments, is_missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        for policy in arguments.policies:
            for ssd_mib in (0, arguments.ssd_mib):
                for row in rows(
                    Path(folder).absolute(), policy, arguments.ram_mib * MIB, ssd_mib * MIB
                ):
                    print(row, flush=True)
                    is_missed |= not row.is_met
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
