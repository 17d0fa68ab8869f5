"""The file of clear marks: JSON, so that an operator can read it."""

from collections.abc import Mapping

import msgspec
from xxhash import xxh3_64_hexdigest

from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.selector import Selector
from kvcached.wire.stamps import check_stored_stamp

VERSION = 2

_Rows = list[tuple[Selector, int]]


class _Version(msgspec.Struct):
    version: int


class _Version1(_Version, forbid_unknown_fields=True):
    marks: list[tuple[str | None, int]]


class _Version2(_Version):
    marks: _Rows
    checksum: str


def pack_marks(marks: Mapping[Selector, int]) -> bytes:
    rows = list(marks.items())
    return msgspec.json.encode(_Version2(VERSION, rows, _checksum(rows))) + b"\n"


def unpack_marks(raw: bytes) -> _Rows:
    try:
        version = msgspec.json.decode(raw, type=_Version).version
        if version > VERSION:
            raise NewerFormat(f"it has version {version}; this release reads {VERSION}")
        if version == VERSION:
            file = msgspec.json.decode(raw, type=_Version2)
            rows = file.marks
            if file.checksum != _checksum(rows):
                raise FormatError("it does not match its checksum")
        else:
            by_model = msgspec.json.decode(raw, type=_Version1).marks
            rows = [(Selector(model), mark_ns) for model, mark_ns in by_model]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(str(error)) from None
    for selector, mark_ns in rows:
        check_stored_stamp(mark_ns)
        if not selector.is_well_formed:
            raise FormatError("a mark's field or fingerprint is malformed")
    return rows


def _checksum(rows: _Rows) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(rows))
