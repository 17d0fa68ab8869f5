"""vLLM's groups of layers, by which of their blocks a hit needs."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    """The values appear in scopes."""

    FULL = "full"
    WINDOW = "window"
    CHUNKED = "chunked"
    STATE = "state"
    """Mamba or gated delta. A block is the state after its last token."""


class Group(NamedTuple):
    """Layers that share a block table."""

    id: int
    """Its position among vLLM's groups."""
    kind: Kind
    block_size: int
    span: int = 0
    """How many tokens a window looks back, or how many a chunk has."""

    @property
    def order(self) -> slice:
        """That of its chains. A window starts with its newest block, which is evicted last."""
        return slice(None, None, 1 if self.kind is Kind.FULL else -1)

    def needed(self, tokens: int) -> range:
        """The blocks that a request needs to go on after its first `tokens`."""
        match self.kind:
            case Kind.FULL:
                skipped = 0
            case Kind.WINDOW:
                skipped = tokens - self.span
            case Kind.CHUNKED:
                skipped = tokens - tokens % self.span
            case Kind.STATE:
                skipped = tokens - 1
        return range(max(skipped, 0) // self.block_size, tokens // self.block_size)
