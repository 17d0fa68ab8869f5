"""How fast a lower tier delivers now, and whether loading from it beats recomputing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Evidence fades as the source works, so the rate is that of its last few tenths of a second.
_BUSY_HALF_LIFE_SECONDS = 0.1
# A source that is avoided is not measured, so its old rate is doubted until it is tried again.
_IDLE_DOUBLING_SECONDS = 10.0


class Meter:
    """Bytes delivered over the time in which any read was outstanding."""

    def __init__(self) -> None:
        self.queued_bytes = 0
        self.latency_seconds = 0.0
        """What a read waits for its first byte. Only a source that is far away measures it."""
        self._reads = 0
        self._bytes = self._seconds = 0.0
        self._since = 0.0
        """The last delivery, or the start of this busy or idle spell if that is later."""

    def begin(self, size: int, now: float) -> None:
        if not self._reads:
            self._seconds, self._since = self._doubted_seconds(now), now
        self._reads += 1
        self.queued_bytes += size

    def end(self, size: int, now: float, *, delivered: int | None = None) -> None:
        """A read of `size` bytes is over. One that brought nothing counts as very slow."""
        busy = max(0.0, now - self._since)
        kept = 0.5 ** min(busy / _BUSY_HALF_LIFE_SECONDS, 16)
        self._bytes = self._bytes * kept + (
            size if delivered is None else max(delivered, size / 64)
        )
        self._seconds = self._seconds * kept + busy
        self._since = now
        self._reads -= 1
        self.queued_bytes -= size

    def seconds_per_byte(self, now: float) -> float:
        """0 until something has been measured, so that a new source gets its turn."""
        seconds = self._seconds if self._reads else self._doubted_seconds(now)
        measured = seconds / self._bytes if self._bytes else 0.0
        # A source that has stalled delivers nothing to measure, but is no faster than this.
        waited = (now - self._since) / self.queued_bytes if self.queued_bytes else 0.0
        return max(measured, waited)

    def bytes_per_second(self, now: float) -> int:
        """For reports; 0 until something has been measured."""
        cost = self.seconds_per_byte(now)
        return int(1 / cost) if cost > 1e-15 else 0

    def _doubted_seconds(self, now: float) -> float:
        doubt: float = 0.5 ** (max(0.0, now - self._since) / _IDLE_DOUBLING_SECONDS)
        return self._seconds * doubt


class Source(NamedTuple):
    """Where one block would come from. RAM has no meter: the client copies from it directly."""

    meter: Meter | None
    size: int
    tokens: int


def savings(sources: Iterable[Source], tokens_a_second: float, now: float) -> Iterator[float]:
    """The seconds that loading each block saves over recomputing it; negative if it costs more."""
    costs: dict[Meter, float] = {}
    for meter, size, tokens in sources:
        load_seconds = 0.0
        if meter is not None:
            if meter not in costs:
                costs[meter] = meter.seconds_per_byte(now)
                size += meter.queued_bytes
                load_seconds = meter.latency_seconds
            load_seconds += size * costs[meter]
        yield tokens / tokens_a_second - load_seconds
