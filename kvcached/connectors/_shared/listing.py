"""What routers have been told of the daemon's tiers, and what they have yet to be told.

An engine's block is one or more of the daemon's, as when each rank stores its own heads. Tiers are
sets of the bits `IN_RAM` and `IN_SSD`.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from kvcached.wire.table import IN_RAM, IN_SSD

MAX_DIGESTS = 1 << 21
"""Past this many, the blocks that requests used longest ago are withdrawn and forgotten."""
MAX_ABSENT_BLOCKS = 1 << 16
"""Blocks that the daemon lacks are remembered for a while, as their save may be under way."""
MAX_RUN_BLOCKS = 1024
_TIERS = IN_RAM, IN_SSD


class Block(msgspec.Struct, gc=False):
    """One of the engine's blocks. There may be millions, so the collector does not walk them."""

    name: bytes
    parent: bytes | None
    """The name of the block before it."""
    details: Any
    """What the engine's events say of it. It must not refer back to the block."""
    digests: Sequence[bytes]
    tiers: bytearray = msgspec.field(default_factory=bytearray)
    """For each digest."""
    told: int = 0
    last_use: int = 0


class News(NamedTuple):
    """Blocks that have entered a tier, each the child of the one before, or that have left it."""

    has_entered: bool
    tier: int
    blocks: list[Block]


class Listing:
    """The engine's blocks that the daemon holds or may soon hold. For one thread."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, Block] = {}
        # These know a block by its first digest.
        self._blocks: dict[bytes, Block] = {}
        self._absent: dict[bytes, Block] = {}
        self._unasked: dict[bytes, Block] = {}
        self._changed: dict[bytes, Block] = {}
        self._forgotten: list[Block] = []
        self._uses = 0
        self._is_hidden = False

    def __len__(self) -> int:
        return len(self._blocks)

    def use(self, first_digests: Sequence[bytes]) -> list[int]:
        """Note that a request has these blocks. Returns the positions of those to `add`."""
        self._uses += 1
        unknown = []
        for position, digest in enumerate(first_digests):
            if block := self._blocks.get(digest):
                block.last_use = self._uses
                if self._absent.pop(digest, None):
                    self._absent[digest] = block
            else:
                unknown.append(position)
        return unknown

    def add(self, blocks: Sequence[Block]) -> None:
        # The end of a chain first, so that it is forgotten before the blocks that it needs.
        for block in reversed(blocks):
            block.tiers, block.last_use = bytearray(len(block.digests)), self._uses
            self._blocks[block.digests[0]] = self._unasked[block.digests[0]] = block
            self._by_digest.update(dict.fromkeys(block.digests, block))
        while len(self._by_digest) > MAX_DIGESTS:
            count = len(self._blocks) // 16 + 1
            self._forget(heapq.nsmallest(count, self._blocks.values(), attrgetter("last_use")))

    def questions(self) -> Iterator[list[bytes]]:
        """Digests whose tiers are not known. `learn` each batch before taking the next."""
        waiting = list(self._unasked.values())
        for start in range(0, len(waiting), MAX_RUN_BLOCKS):
            blocks = waiting[start : start + MAX_RUN_BLOCKS]
            yield [digest for block in blocks for digest in block.digests]
            for block in blocks:
                del self._unasked[block.digests[0]]

    def learn(self, tiers: Mapping[bytes, int]) -> None:
        """Take in the daemon's tiers for some digests, most of which may be other engines'."""
        for digest in filter(self._by_digest.__contains__, tiers):
            block = self._by_digest[digest]
            block.tiers[block.digests.index(digest)] = tiers[digest]
            self._changed[block.digests[0]] = block

    def doubt(self) -> None:
        """Changes were missed, so ask about every block again."""
        self._unasked = self._blocks.copy()

    def hide(self, is_hidden: bool) -> None:
        """Withdraw every block for as long as the daemon is away."""
        if is_hidden != self._is_hidden:
            self._is_hidden = is_hidden
            self._changed = self._blocks.copy()

    def retell(self, first_digests: Iterable[bytes] | None = None) -> None:
        """Routers no longer know of these blocks, or of any."""
        for digest in self._blocks if first_digests is None else first_digests:
            if block := self._blocks.get(digest):
                block.told = 0
                self._changed[digest] = block

    def clear(self) -> None:
        self._forget(list(self._blocks.values()))

    def take_news(self) -> list[News]:
        """Routers ignore a block whose parent they do not know, so parents come first."""
        changed, self._changed = self._changed, {}
        forgotten, self._forgotten = self._forgotten, []
        # These go first, since a block of the same name may have been added again.
        news = _departures({t: [each for each in forgotten if each.told & t] for t in _TIERS})
        runs: dict[int, list[Block]] = {}
        left: dict[int, list[Block]] = {tier: [] for tier in _TIERS}
        for block in _parents_first(changed.values()):
            held = _tiers_of(block)
            if held:
                self._absent.pop(block.digests[0], None)
            elif block.digests[0] not in self._unasked:
                self._absent[block.digests[0]] = block
            told, block.told = block.told, 0 if self._is_hidden else held
            for tier in _TIERS:
                if told & ~block.told & tier:
                    left[tier].append(block)
                elif block.told & ~told & tier:
                    run = runs.get(tier)
                    if not run or run[-1].name != block.parent or len(run) == MAX_RUN_BLOCKS:
                        run = runs[tier] = []
                        news.append(News(True, tier, run))
                    run.append(block)
        excess = max(0, len(self._absent) - MAX_ABSENT_BLOCKS)
        self._forget(list(islice(self._absent.values(), excess)))
        return news + _departures(left)

    def _forget(self, blocks: list[Block]) -> None:
        for block in blocks:
            for table in (self._blocks, self._absent, self._unasked, self._changed):
                table.pop(block.digests[0], None)
            for digest in block.digests:
                self._by_digest.pop(digest, None)
            if block.told:
                self._forgotten.append(block)


def _tiers_of(block: Block) -> int:
    """A block whose parts lie in different tiers loads at the speed of the SSD."""
    common = IN_RAM | IN_SSD
    for tiers in block.tiers:
        if not tiers:
            return 0
        common &= tiers
    return common or IN_SSD


def _parents_first(blocks: Iterable[Block]) -> Iterator[Block]:
    waiting: dict[bytes | None, Block] = {}
    namesakes = []
    for block in blocks:
        if waiting.setdefault(block.name, block) is not block:
            namesakes.append(block)
    for name in list(waiting):
        chain = []
        while found := waiting.pop(name, None):
            chain.append(found)
            name = found.parent
        yield from reversed(chain)
    yield from namesakes


def _departures(by_tier: Mapping[int, list[Block]]) -> list[News]:
    return [
        News(False, tier, blocks[start : start + MAX_RUN_BLOCKS])
        for tier, blocks in by_tier.items()
        for start in range(0, len(blocks), MAX_RUN_BLOCKS)
    ]
