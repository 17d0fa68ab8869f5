"""The file of clear marks: JSON, so that an operator can read it."""

from collections.abc import Mapping

import msgspec

from kvcached.errors import FormatError, NewerFormat
from kvcached.wire.stamps import check_stored_stamp

VERSION = 1


class _Version(msgspec.Struct):
    version: int


class _Marks(_Version):
    marks: list[tuple[str | None, int]]


def pack_marks(marks: Mapping[str | None, int]) -> bytes:
    return msgspec.json.encode(_Marks(VERSION, list(marks.items()))) + b"\n"


def unpack_marks(raw: bytes) -> list[tuple[str | None, int]]:
    try:
        version = msgspec.json.decode(raw, type=_Version).version
        if version > VERSION:
            raise NewerFormat(f"it has version {version}; this release reads {VERSION}")
        marks = msgspec.json.decode(raw, type=_Marks).marks
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(str(error)) from None
    for _, mark_ns in marks:
        check_stored_stamp(mark_ns)
    return marks
