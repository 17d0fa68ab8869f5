"""The packed format in plain NumPy: what the native code and the kernels must equal."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy
from numpy.typing import NDArray

from kvcached.errors import FormatError
from kvcached.wire.packed import (
    END_BITS,
    HEADER_BYTES,
    MAGIC,
    MAX_ABOVE_MEAN,
    MAX_BASE,
    POSITION_BITS,
    TILE_VALUES,
    WINDOW,
    Format,
)


def pack(form: Format, plain: bytes | memoryview) -> bytes | None:
    """None if it has too many exceptions."""
    values = numpy.frombuffer(plain, "<u2")
    directory, tiles, exceptions = [], [], b""
    for span in _tiles(form):
        lows, highs = values[span] & 0xFF, values[span] >> 8
        magnitudes = highs & 0x7F
        base, outside = window(magnitudes)
        exceptions += (outside | magnitudes[outside] >> 3 << POSITION_BITS).astype("<u2").tobytes()
        if len(exceptions) > 2 * form.max_exceptions:
            return None
        codes = highs >> 7 << 3 | highs & 7
        tiles.append(numpy.append(lows, codes[0::2] | codes[1::2] << 4).astype("u1").tobytes())
        directory.append(struct.pack("<I", len(exceptions) // 2 | base << END_BITS))
    head = b"".join([_header(form), *directory]).ljust(form.tiles_at, b"\0")
    return b"".join([head, *tiles, exceptions]).ljust(form.bytes, b"\0")


def window(magnitudes: NDArray[Any]) -> tuple[int, NDArray[Any]]:
    """The base that every encoder chooses for a tile, and the positions that it leaves out."""
    top = min(int(magnitudes.max()), int(magnitudes.sum()) // len(magnitudes) + MAX_ABOVE_MEAN)
    base = max(0, top - (WINDOW - 1))
    return base, numpy.flatnonzero((magnitudes < base) | (magnitudes >= base + WINDOW))


def unpack(form: Format, packed: bytes | memoryview) -> bytes:
    """Raises `FormatError` unless it starts with a well-formed block."""
    packed = bytes(packed[: form.bytes])  # Another process may write to it meanwhile.
    if len(packed) < form.bytes or not packed.startswith(_header(form)):
        raise FormatError(f"not a packed block of version 1 for {form.plain_bytes} bytes")
    directory = numpy.frombuffer(packed, "<u4", form.tiles, HEADER_BYTES).tolist()
    exceptions = numpy.frombuffer(packed, "<u2", form.max_exceptions, form.exceptions_at)
    values, start = numpy.empty(form.plain_bytes // 2, "<u2"), 0
    for span, entry in zip(_tiles(form), directory, strict=True):
        base, end = divmod(entry, 1 << END_BITS)
        if base > MAX_BASE or not start <= end <= form.max_exceptions:
            raise FormatError("a packed block's directory is out of range")
        count, at = span.stop - span.start, form.tiles_at + span.start * 3 // 2
        uppers, positions = divmod(exceptions[start:end].astype(int), 1 << POSITION_BITS)
        if (numpy.diff(positions, append=count) <= 0).any():
            raise FormatError("a packed block's exceptions are out of order or outside their tile")
        lows = numpy.frombuffer(packed, "u1", count, at)
        pairs = numpy.frombuffer(packed, "u1", count // 2, at + count).astype("u2")
        codes = numpy.stack([pairs & 15, pairs >> 4], axis=1).ravel()
        magnitudes = base + (codes - base & 7)
        magnitudes[positions] = uppers << 3 | codes[positions] & 7
        values[span], start = codes >> 3 << 15 | magnitudes << 8 | lows, end
    return values.tobytes()


def _header(form: Format) -> bytes:
    return MAGIC + struct.pack("<I", form.plain_bytes)


def _tiles(form: Format) -> Iterator[slice]:
    values = form.plain_bytes // 2
    return (slice(at, min(at + TILE_VALUES, values)) for at in range(0, values, TILE_VALUES))
