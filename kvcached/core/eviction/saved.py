"""The blocks in RAM that the SSD also holds, whose room can be taken at no loss."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from kvcached.block import padded
from kvcached.core.catalog import Catalog
from kvcached.core.flat import BlockQueue
from kvcached.core.tenancy.accounts import Tenant, Tenants


class SavedQueue:
    """One owner's, in the order in which they give way: on standby, then least recently used."""

    def __init__(self, catalog: Catalog, active: BlockQueue, standby: BlockQueue) -> None:
        self._catalog = catalog
        self.active = active
        self.standby = standby
        """Victims that the policy has given up, in that order. They stay until RAM is needed."""
        self.bytes = self.standby_bytes = 0

    def __iter__(self) -> Iterator[int]:
        return chain(self.standby, self.active)

    def add(self, run: Sequence[int]) -> None:
        self.active.extend(run)
        self.bytes += self._catalog.bytes_of(run)

    def discard(self, run: Sequence[int]) -> None:
        if len(self._leave_standby(run)) < len(run):
            self.active.discard_all(run)
        self.bytes -= self._catalog.bytes_of(run)

    def stand_by(self, run: Sequence[int]) -> None:
        self.active.discard_all(run)
        self.standby.extend(run)
        self.standby_bytes += self._catalog.bytes_of(run)

    def use(self, run: Sequence[int]) -> list[int]:
        revived = self._leave_standby(run)
        self.active.extend(run)
        return revived

    def _leave_standby(self, run: Sequence[int]) -> list[int]:
        """Returns those that were on it."""
        left = self.standby.discard_all(run) if self.standby_bytes else []
        self.standby_bytes -= self._catalog.bytes_of(left)
        return left


class SavedBlocks:
    """A queue for each tenant. Walking them yields only the blocks that no reservation covers."""

    def __init__(self, catalog: Catalog, tenants: Tenants) -> None:
        self._catalog = catalog
        self._tenants = tenants
        queues = BlockQueue(catalog.capacity), BlockQueue(catalog.capacity)
        self._queues = {0: SavedQueue(catalog, *queues)}
        self._rest = self._queues[0]
        self.bytes = 0

    def __iter__(self) -> Iterator[int]:
        if not self._tenants.is_on:
            return iter(self._rest)
        allowances = self._allowances()
        return chain(
            self._merged(allowances, lambda queue: queue.standby),
            self._merged(allowances, lambda queue: queue.active),
        )

    def on_standby(self) -> Iterable[int]:
        if not self._tenants.is_on:
            return self._rest.standby
        return self._merged(self._allowances(), lambda queue: queue.standby)

    @property
    def spare_bytes(self) -> float:
        """The part of `bytes` that any put may take."""
        if not self._tenants.is_on:
            return self.bytes
        return sum(min(queue.bytes, most) for queue, most in self._allowances().items())

    @property
    def standby_bytes(self) -> float:
        """The part of `spare_bytes` that is on standby."""
        if not self._tenants.is_on:
            return self._rest.standby_bytes
        return sum(min(queue.standby_bytes, most) for queue, most in self._allowances().items())

    def of(self, tenant: Tenant) -> SavedQueue:
        if not (queue := self._queues.get(number := tenant.number)):
            queues = self._rest.active.sibling(number), self._rest.standby.sibling(number)
            queue = self._queues[number] = SavedQueue(self._catalog, *queues)
        return queue

    def add(self, run: Sequence[int]) -> None:
        self._change(SavedQueue.add, run)

    def discard(self, run: Sequence[int]) -> None:
        self._change(SavedQueue.discard, run)

    def stand_by(self, run: Sequence[int]) -> None:
        self._change(SavedQueue.stand_by, run)

    def use(self, run: Sequence[int]) -> list[int]:
        """Put blocks last. Returns those of them that were on standby."""
        return [b for tenant, part in self._tenants.split(run) for b in self.of(tenant).use(part)]

    def _change(
        self, change: Callable[[SavedQueue, Sequence[int]], None], run: Sequence[int]
    ) -> None:
        for tenant, part in self._tenants.split(run):
            queue = self.of(tenant)
            self.bytes -= queue.bytes
            change(queue, part)
            self.bytes += queue.bytes

    def _allowances(self) -> dict[SavedQueue, float]:
        """How many bytes each queue may give."""
        allowances: dict[SavedQueue, float] = {self._rest: self._rest.bytes}
        for tenant in self._tenants.by_number.values():
            if (over := tenant.ram.held - tenant.ram.reserved) > 0:
                allowances[self.of(tenant)] = over
        return allowances

    def _merged(
        self, allowances: dict[SavedQueue, float], part: Callable[[SavedQueue], BlockQueue]
    ) -> Iterator[int]:
        def allowed(queue: SavedQueue) -> Iterator[int]:
            for block in part(queue):
                if allowances[queue] <= 0:
                    return
                allowances[queue] -= padded(self._catalog.sizes[block])
                yield block

        yield from heapq.merge(*map(allowed, allowances), key=self._catalog.last_used)
