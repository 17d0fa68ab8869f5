"""What a drain has placed, and what it could not."""

from collections import defaultdict

import attrs


@attrs.define
class Amount:
    blocks: int = 0
    bytes: int = 0

    def add(self, blocks: int, size: int) -> None:
        self.blocks += blocks
        self.bytes += size


@attrs.define
class DrainReport:
    """Once the drain is over, `wanted` is the sum of the placed and the unplaced."""

    is_over: bool = False
    wanted: Amount = attrs.field(factory=Amount)
    to_peers: Amount = attrs.field(factory=Amount)
    to_objects: Amount = attrs.field(factory=Amount)
    unplaced: defaultdict[str, Amount] = attrs.field(factory=lambda: defaultdict(Amount))
    """By the reason."""
    retained_prefixes: int = 0
    retained_prefixes_kept: int = 0
    """Those that a peer now retains until the same time."""
    problems: dict[str, str] = attrs.field(factory=dict)
    """Why a peer took nothing, by its node id."""

    def close(self, reason: str) -> None:
        """Put down to `reason` whatever has not been counted."""
        counted = [self.to_peers, self.to_objects, *self.unplaced.values()]
        if blocks := self.wanted.blocks - sum(amount.blocks for amount in counted):
            size = self.wanted.bytes - sum(amount.bytes for amount in counted)
            self.unplaced[reason].add(blocks, size)
        self.is_over = True
