"""The public face of the client. It checks arguments and leaves the work to its neighbours."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from numbers import Real
from pathlib import Path
from types import EllipsisType
from typing import Self

import attrs

from kvcached.address import Scope
from kvcached.block import Tier
from kvcached.client import dmabuf, reading, writing
from kvcached.client.arguments import Buffer, batches, byte_views, checked_digests, checked_layer
from kvcached.client.leases import Reservation, take_back
from kvcached.client.link import Link
from kvcached.client.reports import Chain, Reports
from kvcached.client.table import Stop
from kvcached.client.weighing import worth_loading
from kvcached.errors import InvalidRequest
from kvcached.stats import Stats
from kvcached.wire import local
from kvcached.wire.selector import Selector

_MAX_TIMEOUT_SECONDS = 86400
_MAX_RETAIN_SECONDS = 366 * 86400
_MAX_PREFILL_RATE = 10**15


class Client:
    """A handle on this machine's daemon. It is thread-safe, and survives restarts and forks.

    It connects on first use. A daemon that is down or silent makes a call raise `Unavailable`
    within `timeout` seconds, and the next call tries again.

    Reads take a block whole, by the layer it starts at (`first_layer`), or just one `layer` of it.

    `engine` names the engine that this client is part of, the same in each of its processes. Its
    hits are then counted from `report_request` alone.
    """

    def __init__(
        self,
        uds: str | os.PathLike[str] | None = None,
        timeout: float = 5.0,
        *,
        engine: str | None = None,
    ) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout <= _MAX_TIMEOUT_SECONDS):
            raise InvalidRequest(
                f"timeout must be above 0 and at most {_MAX_TIMEOUT_SECONDS} s, not {timeout!r}"
            )
        if engine is not None and not (
            isinstance(engine, str) and 0 < len(engine) <= local.MAX_NAME and engine.isprintable()
        ):
            raise InvalidRequest(
                f"an engine's name has 1 to {local.MAX_NAME} printable characters, not {engine!r}"
            )
        path = Path(uds).expanduser().absolute() if uds else None
        self._link = Link(path, float(timeout), engine or "")
        self._reports = Reports()
        self._finalizer = weakref.finalize(self, self._link.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, which drops this client's GPU entries. Open views stay valid."""
        self._finalizer()

    @property
    def block_size_tokens(self) -> int:
        """The daemon's suggestion, for callers that are free to choose."""
        return self._link.session().welcome.block_size_tokens

    def put(
        self,
        scope: Scope,
        digests: Iterable[bytes],
        blocks: Iterable[Buffer],
        layers: int = 1,
        *,
        layer: int = 0,
        parent: bytes | None = None,
    ) -> int:
        """Store a run of one chain and return how many leading blocks are now held.

        Each block has `layers` equal layers, from `layer` on. `parent` is the digest before the
        first. It never waits for eviction: when there is no room, it stores fewer blocks.
        """
        digests = checked_digests(digests)
        views = byte_views(blocks, len(digests), writable=False)
        sizes = [len(view) for view in views]
        request = writing.checked_request(scope, digests, sizes, layer, layers, parent)
        return writing.put(self._link.session(), request, views)

    @contextmanager
    def reserve(
        self,
        scope: Scope,
        digests: Iterable[bytes],
        sizes: Sequence[int],
        layers: int = 1,
        *,
        layer: int = 0,
        parent: bytes | None = None,
    ) -> Iterator[Reservation]:
        """A `put` of at most 1024 blocks whose bytes the caller writes straight into the arena."""
        digests = checked_digests(digests)
        if len(digests) > local.MAX_BATCH:
            raise InvalidRequest(f"reserve at most {local.MAX_BATCH} blocks, not {len(digests)}")
        request = writing.checked_request(scope, digests, sizes, layer, layers, parent)
        request.node = writing.own_node(session := self._link.session())
        with closing(Reservation(session, request)) as reservation:
            yield reservation

    def match(
        self,
        digests: Iterable[bytes],
        layer: int = 0,
        *,
        prefill_tokens_per_sec: float | None = None,
    ) -> int:
        """How many leading blocks RAM, the SSD or a known peer holds.

        Given the engine's prefill rate, it leaves out those that would be quicker to recompute.
        """
        digests, layer = checked_digests(digests), checked_layer(layer)
        session = self._link.session()
        rate = _prefill_rate(prefill_tokens_per_sec)
        count = held = reading.match(session, digests, layer)
        if rate:
            count = worth_loading(session, matched := digests[:held], layer, rate)
            self._reports.note_weighing(matched, count)
        if not self._link.engine and (
            report := self._reports.of_match(digests, layer, held, count)
        ):
            session.send_report(report)
        return count

    def report_request(
        self,
        request_id: str,
        chains: Sequence[Chain],
        *,
        tokens: int,
        engine_tokens: int = 0,
        matched_tokens: int = 0,
        loaded_tokens: int = 0,
        looked_up_at: float | None = None,
        prefill_tokens_per_sec: float | None = None,
        token_ids: Sequence[int] | None = None,
        keys: Sequence[bytes | str] | None = None,
        missing: Iterable[bytes] = (),
        reason: str | None = None,
        detail: str = "",
    ) -> None:
        """Say, once, what became of a request's lookup. It neither waits nor needs a daemon.

        `chains` has a scope and its digests for each rank and KV group, with rank 0's full
        attention first. Of the prompt's `tokens`, the engine held the first `engine_tokens`, the
        lookup found the first `matched_tokens`, and `loaded_tokens` were loaded after the engine's.
        `looked_up_at` is `time.monotonic()` before the first lookup.

        With the prompt's `token_ids`, or the `keys` behind the first chain, the daemon can tell
        that another scope holds it. It keeps neither. `missing` are digests that stopped the match
        and are not a chain's next block. `reason` is what only the engine knows: "not_cacheable",
        "daemon_away", "too_slow" or "load_failed", with a short `detail`.
        """
        if not self._link.engine:
            raise InvalidRequest('to report requests, name the engine: Client(engine="...")')
        report = self._reports.of_request(
            request_id,
            chains,
            tokens=tokens,
            engine_tokens=engine_tokens,
            matched_tokens=matched_tokens,
            loaded_tokens=loaded_tokens,
            looked_up_at=looked_up_at,
            rate=_prefill_rate(prefill_tokens_per_sec),
            token_ids=token_ids,
            keys=keys,
            missing=missing,
            reason=reason,
            detail=detail,
        )
        self._link.report_request(report)

    def get(
        self, digests: Iterable[bytes], layer: int | None = None, *, first_layer: int = 0
    ) -> list[bytes | None]:
        """The bytes of each block, or None."""
        digests = checked_digests(digests)
        blocks: list[bytes | None] = [None] * len(digests)
        at = checked_layer(first_layer if layer is None else layer)
        reading.read(self._link.session(), digests, at, layer is None, blocks, True)
        return blocks

    def get_into(
        self,
        digests: Iterable[bytes],
        buffers: Iterable[Buffer],
        layer: int | None = None,
        *,
        first_layer: int = 0,
    ) -> int:
        """Fill buffers with the leading blocks and return how many. The rest are undefined."""
        session = self._link.latest
        if session and session.is_open and (hits := session.mapping.hits):  # noqa: SIM102
            if run := hits.fill(digests, buffers, layer, first_layer):
                session.report(run)
                return len(run[1])
        digests = checked_digests(digests)
        targets = byte_views(buffers, len(digests), writable=True)
        at = checked_layer(first_layer if layer is None else layer)
        return reading.read(self._link.session(), digests, at, layer is None, targets, False)

    def get_into_dmabuf(
        self,
        digests: Iterable[bytes],
        fd: int,
        offsets: Iterable[int],
        size: int,
        *,
        first_layer: int = 0,
        copy: dmabuf.Copy | None = None,
    ) -> int:
        """As `get_into`, for whole blocks of `size` bytes at `offsets` in a dma-buf.

        Over RDMA a peer's blocks land there directly. The others pass through the arena, and
        `copy(offset, block)` must finish writing each; without it the buffer is mapped. It can
        also raise `BufferInUse`.
        """
        digests, layer = checked_digests(digests), checked_layer(first_layer)
        offsets = dmabuf.checked_offsets(fd, offsets, size, len(digests))
        return dmabuf.read(self._link.session(), digests, layer, fd, offsets, size, copy)

    @contextmanager
    def view(
        self, digests: Iterable[bytes], layer: int | None = None, *, first_layer: int = 0
    ) -> Iterator[list[memoryview]]:
        """The leading blocks, read-only and in place, as far as they fit in half of RAM.

        They stay pinned until the block ends and no buffer made from them lives.
        """
        digests = checked_digests(digests)
        at = checked_layer(first_layer if layer is None else layer)
        views: list[memoryview] = []
        try:
            reading.view(self._link.session(), digests, at, layer is None, views)
            yield views
        finally:
            take_back(views)
            views.clear()

    def prefetch(self, digests: Iterable[bytes], layer: int = 0) -> None:
        """Have the daemon start to bring the leading blocks into RAM. It does not wait."""
        digests, layer = checked_digests(digests), checked_layer(layer)
        session = self._link.session()
        for batch in batches(digests):
            session.outbox.add(local.Prefetch(batch, layer))
        session.post(session.timeout)

    def locate(self, digests: Iterable[bytes], layer: int = 0) -> list[Tier | None]:
        """The nearest tier of this node that holds each address, or None. It counts as no use."""
        digests, layer = checked_digests(digests), checked_layer(layer)
        session = self._link.session()
        if table := session.mapping.table:
            places = [table.locate(digest, layer) for digest in digests]
            if Stop.UNSURE not in places:
                return [place if isinstance(place, Tier) else None for place in places]
        return [
            Tier(tier) if tier else None
            for batch in batches(digests)
            for tier in session.call(local.Locate(batch, layer), local.Numbers).values
        ]

    def report_gpu(self, digests: Iterable[bytes], layer: int = 0, size: int = 0) -> int:
        """Say that this engine's GPU holds these blocks, of `size` bytes each.

        The entries last until `drop_gpu` or `close`, and a restarted daemon is told of them again,
        even if this call raised `Unavailable`. Returns how many fit under the node's limit.
        """
        digests = checked_digests(digests)
        return self._link.report_gpu(digests, checked_layer(layer), checked_layer(size, "size"))

    def drop_gpu(self, digests: Iterable[bytes], layer: int = 0) -> None:
        """Say that this engine's GPU no longer holds these blocks."""
        self._link.report_gpu(checked_digests(digests), checked_layer(layer), None)

    def arena(self) -> memoryview:
        """The memory in which views and reservations lie, to register with a device.

        It is a new object after each reconnection.
        """
        return self._link.session().mapping.arena

    def flush(self) -> None:
        """Return once what RAM holds is also safe on the SSD, or raise `FlushError`."""
        self._link.session().call(local.Flush(self._link.timeout), local.Done)

    def retain(self, digests: Iterable[bytes], seconds: float, layer: int = 0) -> int:
        """Keep a prefix for `seconds`, against everything but `release`, `clear` and max age.

        It returns once the leading blocks that this node holds are safe on the SSD, and says how
        many they are. Raises `RetentionFull` past the cap, and `FlushError` if the SSD fails.
        """
        digests, layer = checked_digests(digests), checked_layer(layer)
        seconds = _positive("seconds", seconds, _MAX_RETAIN_SECONDS)
        session, count = self._link.session(), 0
        for part in _prefix_parts(digests):
            kept = session.call(local.Retain(session.timeout, part, layer, seconds), local.Done)
            count += kept.count
            if kept.count < len(part):
                break
        return count

    def release(self, digests: Iterable[bytes], layer: int = 0) -> int:
        """End a prefix's retention. Returns how many blocks no other retained prefix needs."""
        digests, layer = checked_digests(digests), checked_layer(layer)
        session = self._link.session()
        return sum(
            session.call(local.EndRetention(session.timeout, part, layer), local.Done).count
            for part in reversed(_prefix_parts(digests))
        )

    def clear(
        self,
        model: str | None = None,
        *,
        salt: str | EllipsisType = ...,
        tenant: str | EllipsisType = ...,
    ) -> int:
        """Remove this node's blocks for good: a model's, a salt's, a tenant's, or all. Counts them.

        `salt` is the one that requests carry. If an engine hides the salt of blocks that are left,
        it raises `KvcachedError` after removing the others.
        """
        if model is not None:
            model = Scope(model=model, dtype="", block_size=1).model
        # Not None as the default: a request with no salt must not turn into a clear of everything.
        fields = [field for field in (("salt", salt), ("tenant", tenant)) if field[1] is not ...]
        if len(fields) > 1:
            raise InvalidRequest("nothing was cleared: give a salt or a tenant, not both")
        selector = Selector.of(model, *fields[0]) if fields else Selector(model)
        session = self._link.session()
        request = local.clear_request(selector, session.timeout, session.welcome)
        return session.call(request, local.Done).count

    def stats(self) -> Stats:
        reply = self._link.session().call(local.GetStats(), local.StatsReply)
        # A newer daemon may count more than this release knows.
        known = attrs.fields_dict(Stats)
        return Stats(**{name: value for name, value in reply.stats.items() if name in known})


def _positive(name: str, value: object, most: int) -> float:
    if isinstance(value, Real) and 0 < float(value) <= most:
        return float(value)
    raise InvalidRequest(f"{name} must be a number above 0 and at most {most}, not {value!r}")


def _prefill_rate(value: float | None) -> float:
    """0 for none."""
    return 0.0 if value is None else _positive("prefill_tokens_per_sec", value, _MAX_PREFILL_RATE)


def _prefix_parts(digests: list[bytes]) -> list[list[bytes]]:
    size = local.MAX_PREFIX_BLOCKS
    return [digests[start : start + size] for start in range(0, len(digests), size)]
