"""What is stored on disk: `.kvb` headers, index records, clear marks and the retention log."""

from collections.abc import Iterator

import attrs

from fuzz.parts import FIRST_PUT_NS, LONG_SCOPE, Choices, parse, round_trip, sample_meta
from kvcached.abc import StoredBlock
from kvcached.address import Scope
from kvcached.block import MAX_BLOCK_BYTES, BlockMeta, checksum
from kvcached.core.marks import ClearMarks
from kvcached.wire import kvb, marks, record, retention
from kvcached.wire.meta import pack_meta, unpack_meta
from kvcached.wire.record_columns import Record, read_records
from kvcached.wire.selector import Selector
from kvcached.wire.table import IN_SSD

_HEADER, _SEALED_HEADER, _RECORD, _META, _SCOPE, _MARKS, _LOG = range(7)
_SEAL_BYTES = 16


def seeds() -> Iterator[bytes]:
    metas = sample_meta(1), sample_meta(2, 4096, LONG_SCOPE)
    for meta in metas:
        header = kvb.pack_header(meta).rstrip(b"\0")
        yield bytes([_HEADER]) + header
        yield bytes([_SEALED_HEADER, 9, 0]) + header[_SEAL_BYTES:]
        block = StoredBlock(meta, 3, FIRST_PUT_NS)
        for drive in 0, 77:
            yield bytes([_RECORD]) + record.pack_record(block, IN_SSD, drive)
        yield bytes([_META]) + pack_meta(meta)
        yield bytes([_SCOPE]) + meta.scope.pack()
    selectors = Selector(), Selector(LONG_SCOPE.model), Selector.of(None, "salt", "s")
    yield bytes([_MARKS]) + marks.pack_marks(dict.fromkeys(selectors, FIRST_PUT_NS))
    yield bytes([_MARKS]) + b'{"version":1,"marks":[[null,5],["org/model",6]]}'
    promises = [retention.Promise(meta.address, meta.first_put_ns, 8192, 9, 0) for meta in metas]
    yield bytes([_LOG]) + retention.HEADER + b"".join(map(retention.pack_promise, promises))


def check(data: bytes) -> None:
    choices = Choices(data)
    kind = choices.among(range(7))
    if kind == _HEADER:
        _check_header(choices.rest().ljust(kvb.HEADER_BYTES, b"\0"), 0)
    elif kind == _SEALED_HEADER:
        bit, body = choices.number(2), choices.rest().ljust(kvb.HEADER_BYTES - _SEAL_BYTES, b"\0")
        _check_header(kvb.MAGIC + checksum(body).to_bytes(8, "little") + body, bit)
    elif kind == _RECORD:
        _check_record(choices.rest())
    elif kind == _META:
        if meta := round_trip(unpack_meta, pack_meta, choices.rest()):
            _check_shape(meta)
    elif kind == _SCOPE:
        if scope := parse(Scope.unpack, raw := choices.rest()):
            assert scope.pack() == raw
    elif kind == _MARKS:
        listed = round_trip(
            lambda raw: dict(marks.unpack_marks(raw)), marks.pack_marks, choices.rest()
        )
        for mark_ns in (listed or {}).values():
            _check_stamp(mark_ns)
    else:
        _check_log(choices.rest())


def _check_header(page: bytes, bit: int) -> None:
    if meta := round_trip(kvb.unpack_header, kvb.pack_header, page):
        _check_meta(meta)
        assert kvb.describes(page, pack_meta(meta))
        assert not kvb.describes(page, pack_meta(attrs.evolve(meta, checksum=meta.checksum ^ 1)))
        damaged = bytearray(page)
        damaged[bit // 8 % len(page)] ^= 1 << bit % 8
        assert parse(kvb.unpack_header, bytes(damaged)) is None, "a flipped bit went unnoticed"


def _check_record(raw: bytes) -> None:
    """Start-up, which reads many at once, must take what a reader of one takes, and no other."""
    found = round_trip(record.unpack_record, lambda pair: record.pack_record(*pair), raw)
    sound = StoredBlock(sample_meta(1), 3, FIRST_PUT_NS)
    wanted, key = [(Record.of(sound), sound.meta)], sound.meta.address.pack()
    items = [(key, record.pack_record(sound, IN_SSD))]
    if found:
        block, tiers = found
        _check_meta(block.meta)
        key = block.meta.address.pack()
        if tiers & IN_SSD:
            drive, used_ns = record.drive_of(raw), block.last_used_ns
            stored = Record.of(block)._replace(drive=drive, last_used_ns=used_ns)
            wanted.append((stored, block.meta))
    if read := parse(lambda raw: read_records([*items, (key, raw)]), raw):
        rows = map(read[0].row, range(len(read[0])))
        assert [(row, row.meta) for row in rows] == wanted
        assert read[1] == [key] * (2 - len(wanted))
    else:
        assert raw[0] > record.VERSION


def _check_meta(meta: BlockMeta) -> None:
    _check_shape(meta)
    _check_stamp(meta.first_put_ns)


def _check_shape(meta: BlockMeta) -> None:
    assert 0 < meta.size <= MAX_BLOCK_BYTES and meta.size % meta.layers == 0
    assert meta.address.layer + meta.layers <= 2**32


def _check_stamp(stamp_ns: int) -> None:
    """A node that has seen this time must still be able to stamp and store its own blocks."""
    seen = ClearMarks()
    seen.observe(stamp_ns)
    pack_meta(attrs.evolve(sample_meta(1), first_put_ns=seen.stamp(FIRST_PUT_NS) + 10**15))


def _check_log(raw: bytes) -> None:
    promises = parse(lambda log: list(retention.unpack_log(log)), raw)
    for number, promise in enumerate(promises or ()):
        start = len(retention.HEADER) + number * retention.RECORD_BYTES
        end = start + retention.RECORD_BYTES
        assert promise is None or retention.pack_promise(promise) == raw[start:end]
        if number < 4:
            torn = list(retention.unpack_log(raw[: end - 1]))
            assert promises and torn == promises[:number], "a torn record cost another"
