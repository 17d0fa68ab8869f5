"""The work that every contender gets."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench.figures import KIB, MIB

SIZES = (64 * KIB, MIB, 2 * MIB)
BATCH_BYTES = 32 * MIB
# In this order, a block is read only after the batches have pushed it out of the CPU's caches.
PHASES = ("put", "batched put", "batched get", "get")


@dataclass(frozen=True)
class Chain:
    """The blocks of one call. They lie side by side in the client's memory, from `offset`."""

    number: int
    """Unique in a run, so that no key is ever put twice."""
    offset: int
    count: int
    size: int

    @property
    def offsets(self) -> range:
        return range(self.offset, self.offset + self.count * self.size, self.size)

    @property
    def keys(self) -> list[str]:
        return [f"{self.number}.{position}" for position in range(self.count)]

    def views(self, memory: memoryview) -> list[memoryview]:
        return [memory[offset : offset + self.size] for offset in self.offsets]


@dataclass(frozen=True)
class Workload:
    """One round's blocks, which the clients share out."""

    size: int
    singles: int
    batches: int
    batch_blocks: int

    @classmethod
    def standard(cls, size: int, batched_bytes: int) -> "Workload":
        singles = max(64, 32 * MIB // size)
        return cls(size, singles, batched_bytes // BATCH_BYTES, BATCH_BYTES // size)

    @property
    def total_bytes(self) -> int:
        return (self.singles + self.batches * self.batch_blocks) * self.size

    @property
    def capacity_bytes(self) -> int:
        """What a cache is given: enough that none reaches its watermark and evicts."""
        return self.total_bytes * 4 // 3 + 16 * MIB

    def share(self, clients: int) -> "Workload":
        return Workload(
            self.size, self.singles // clients, self.batches // clients, self.batch_blocks
        )

    def chains(self, first_number: int) -> Iterator[Chain]:
        """The single blocks, then the batches."""
        offset = 0
        for step, count in enumerate([1] * self.singles + [self.batch_blocks] * self.batches):
            yield Chain(first_number + step, offset, count, self.size)
            offset += count * self.size
