"""One node's requests to the bucket: their deadlines, their count, and the store's health."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import trio

from kvcached.backoff import BackOff
from kvcached.core.delivery import Meter
from kvcached.services.runtime.pulse import Pulse
from kvcached.services.tiers.objects.bucket import (
    MAX_DELETIONS,
    Bucket,
    BucketError,
    Missing,
    Page,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REQUEST_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 1 << 20
# A failure this soon after the last one belongs to the same spell, and is not logged again.
_QUIET_SECONDS = 300.0
# A reply this small takes about one round trip.
_SMALL_BYTES, _SMALL_PAGE = 256 << 10, 16
_LATENCY_WEIGHT = 0.25


class Link:
    """Every method raises `BucketError`. Reads and writes fail apart, as permissions may differ."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.meter = Meter()
        self.requests = self.errors = 0
        self.read_trouble = self.write_trouble = ""
        """Reads resume with `recover`, and writes at `writable_at`."""
        self.writable_at = self.troubled_since = -math.inf
        self.changed = Pulse()
        """Fires when `read_trouble` begins."""
        self._write_pauses = BackOff(first_seconds=1, longest_seconds=60)
        self._failed_at = -math.inf
        self._is_logged = False

    async def list(self, folder: str, after: str) -> Page:
        began = trio.current_time()
        page = await self._request(partial(self._bucket.list, folder, after), 0, self.fail)
        if len(page.objects) <= _SMALL_PAGE:
            self._note_round_trip(began)
        return page

    async def read(self, name: str, start: int, end: int) -> memoryview:
        began, call = trio.current_time(), partial(self._bucket.read, name, start, end)
        data = await self._request(call, end - start, self.fail)
        if end - start <= _SMALL_BYTES:
            self._note_round_trip(began)
        return data

    async def write(self, name: str, data: memoryview) -> None:
        await self._change(partial(self._bucket.write, name, data), len(data))

    async def delete(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), MAX_DELETIONS):
            await self._change(partial(self._bucket.delete, names[start:][:MAX_DELETIONS]), 0)

    def fail(self, trouble: str) -> None:
        """Take the tier out of service."""
        self._note_failure(trouble, "its blocks are misses")
        if not self.read_trouble:
            self.changed.fire()
        self.read_trouble = trouble

    def recover(self) -> None:
        self.read_trouble = ""
        self._note_health()

    async def _change(self, call: Callable[[], Awaitable[None]], size: int) -> None:
        await self._request(call, size, self._fail_writes)
        self._write_pauses.reset()
        self.write_trouble = ""
        self._note_health()

    async def _request(
        self, call: Callable[[], Awaitable[T]], size: int, fail: Callable[[str], None]
    ) -> T:
        self.requests += 1
        seconds = _REQUEST_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        try:
            with trio.move_on_after(seconds):
                return await call()
            raise BucketError(f"it did not answer in {seconds:.0f} s")
        except Missing:
            raise
        except BucketError as error:
            fail(str(error))
            raise

    def _fail_writes(self, trouble: str) -> None:
        self._note_failure(trouble, "nothing is written to it")
        self.write_trouble = trouble
        if (now := trio.current_time()) >= self.writable_at:
            self.writable_at = now + self._write_pauses.next_pause(now)

    def _note_failure(self, trouble: str, cost: str) -> None:
        self.errors += 1
        now = trio.current_time()
        if not (self.read_trouble or self.write_trouble):
            self.troubled_since = now
        if now - self._failed_at > _QUIET_SECONDS and not self._is_logged:
            logger.warning("the object store fails, so %s for now: %s", cost, trouble)
            self._is_logged = True
        self._failed_at = now

    def _note_health(self) -> None:
        if self._is_logged and not (self.read_trouble or self.write_trouble):
            logger.info("the object store works again")
            self._is_logged = False

    def _note_round_trip(self, began: float) -> None:
        meter, seconds = self.meter, trio.current_time() - began
        weight = _LATENCY_WEIGHT if meter.latency_seconds else 1
        meter.latency_seconds += weight * (seconds - meter.latency_seconds)
