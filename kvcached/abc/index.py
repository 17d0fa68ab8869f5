"""Plugins in the entry-point group `kvcached.index`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs


@attrs.frozen
class IndexSettings:
    """The one argument of an index factory. A factory that cannot start raises `StartupError`."""

    path: Path
    """`index_dir`. It may not exist: an index that needs it creates it."""
    options: Mapping[str, object] = attrs.field(factory=dict)
    """The config's `[kv.plugins.NAME]` table."""


class Index(ABC):
    """A map from 36-byte addresses to opaque records of what the SSD holds.

    The daemon reads it only at start-up and can rebuild it from the SSD tier, so an index that
    finds itself damaged starts empty. Calls never overlap.
    """

    @abstractmethod
    def scan(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield every address and record, in any order. It may block, briefly.

        If it finds damage halfway, it raises `OSError`, and `reset` follows.
        """

    @abstractmethod
    async def apply(self, changes: Sequence[tuple[bytes, bytes | None]]) -> None:
        """Write up to 256 records in order, where None deletes; or raise `OSError`."""

    @abstractmethod
    async def sync(self) -> None:
        """Make every finished `apply` survive a power cut, or raise `OSError`."""

    async def reset(self) -> None:
        """Start empty, or raise `OSError`. After a failure, it is the only call until it succeeds.

        The daemon then writes every record again.
        """
        keys = [key for key, _ in self.scan()]
        for start in range(0, len(keys), 256):
            await self.apply([(key, None) for key in keys[start : start + 256]])

    @abstractmethod
    def close(self) -> None:
        """Release what the factory opened. Closing twice is fine."""
