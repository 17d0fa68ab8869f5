"""Which packs give way to the cap."""

from bisect import bisect_right
from collections.abc import Iterator

import trio

from kvcached.address import Address
from kvcached.core.scopes import needs_ancestors
from kvcached.services.tiers.objects.index import Index, Pack
from kvcached.services.tiers.objects.rules import Rules

_PER_STEP = 256


async def over_cap(index: Index, rules: Rules) -> list[str]:
    """The oldest packs, but none before those that need its blocks. All nodes choose alike."""
    packs, room = list(index.packs.values()), rules.cap_bytes - rules.slack_bytes
    weights: dict[Pack, int] = {}
    for count, pack in enumerate(packs, 1):
        weights[pack] = rules.weight(pack.size, pack.blocks)
        if count % (16 * _PER_STEP) == 0:
            await trio.lowlevel.checkpoint()
    if sum(weights.values()) <= room:
        return []
    packs.sort(key=lambda pack: pack.name)
    packs.sort(key=lambda pack: pack.written_ns, reverse=True)
    for count, pack in enumerate(_most_useful_first(index, packs), 1):
        if (room := room - weights.get(pack, 0)) < 0:
            break
        weights.pop(pack, None)
        if count % _PER_STEP == 0:
            await trio.lowlevel.checkpoint()
    return [pack.name for pack in weights]


def _most_useful_first(index: Index, latest_first: list[Pack]) -> Iterator[Pack]:
    """Each pack, perhaps several times, after those that hold its blocks' ancestors."""
    # By runs: a pack mixes chains, so by whole packs every one would soon need all older ones.
    seen: set[tuple[str, int]] = set()
    for latest in latest_first:
        for start in latest.run_starts if needs_ancestors(latest.scope) else ():
            pack, above = latest, []
            while (pack.name, start) not in seen:
                seen.add((pack.name, start))
                row = pack.table.row(start)
                if not (row.has_parent and (parent := index.find(Address(row.parent, row.layer)))):
                    break
                above.append(pack := parent.pack)
                start = pack.run_starts[bisect_right(pack.run_starts, parent.position) - 1]
            yield from reversed(above)
        yield latest
