"""Packed blocks: the native code and the reference agree on any bytes, and stay within bounds."""

import ctypes
import mmap
from collections.abc import Iterator
from itertools import pairwise

import numpy

from fuzz.parts import Choices, parse
from kvcached import accel
from kvcached.connectors._shared.packing import reference
from kvcached.libc import address_of
from kvcached.wire.packed import ALIGNMENT, HEADER_BYTES, Format, format_of

_ROOM_BYTES = 64 << 10
_FILLER = 0xA5


def _room_before_a_trap() -> memoryview:
    """Memory after whose end any access kills the process."""
    memory = memoryview(mmap.mmap(-1, _ROOM_BYTES + mmap.PAGESIZE))
    trap = ctypes.c_void_p(address_of(memory) + _ROOM_BYTES)
    assert ctypes.CDLL(None).mprotect(trap, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[:_ROOM_BYTES]


_BLOCK_ROOM, _PAGE_ROOM = _room_before_a_trap(), _room_before_a_trap()


def seeds() -> Iterator[bytes]:
    changed_values = b"\x02" + b"\x01\x00\xff" + b"\x07\x20\x00"
    for rows in (0, 63, 64, 150):
        for run_bytes in (b"\x80\x00", b"\x00\x08", b"\x4d\x01"):
            start = bytes([rows]) + run_bytes + b"\x3c\x06" + changed_values
            yield start
            yield start + b"".join(bytes([part, 1, 0, 0x0F]) for part in (1, 2))


def check(data: bytes) -> None:
    choices = Choices(data)
    form = format_of(ALIGNMENT * (1 + choices.number()))
    assert form
    runs = _runs(form.plain_bytes, max(8, choices.number(2)))
    plain = _values(form, choices)
    packed = reference.pack(form, plain)
    assert packed is None or reference.unpack(form, packed) == plain
    block = _BLOCK_ROOM[-form.bytes :]
    block[:] = bytes([_FILLER]) * form.bytes
    if accel.ENABLED:
        _PAGE_ROOM[:] = _room_with(plain, runs)
        unfit = accel.native.pack_pages(block, [0], [0], runs.data, form.bytes)
        assert (None if unfit else block) == packed
        assert accel.native.unfit_pages([0], runs.data) == unfit
    if packed:
        block[:] = packed
        while choices:
            part = choices.among([0, HEADER_BYTES, form.exceptions_at, form.tiles_at])
            block[(part + choices.number(2)) % form.bytes] = choices.number()
        _check_unpacking(form, block, runs)


def _check_unpacking(form: Format, block: memoryview, runs: numpy.ndarray) -> None:
    expected = parse(lambda raw: reference.unpack(form, raw), bytes(block))
    if not accel.ENABLED:
        return
    _PAGE_ROOM[:] = bytes([_FILLER]) * _ROOM_BYTES
    assert bool(accel.native.unpack_pages(block, [0], [0], runs.data)) == (expected is None)
    starts = (runs[:, 0] - address_of(_PAGE_ROOM)).tolist()
    found = b"".join(_PAGE_ROOM[at : at + n] for at, n in zip(starts, runs[:, 3], strict=True))
    assert _room_with(expected or found, runs) == _PAGE_ROOM


def _values(form: Format, choices: Choices) -> bytes:
    """Values of some neighbouring magnitudes, in which the input then changes bytes."""
    lowest, spread = choices.number(), 1 + choices.number() % 9
    plain = numpy.random.default_rng(0).integers(0, 256, form.plain_bytes, numpy.uint8)
    plain[1::2] = plain[1::2] & 0x80 | (plain[1::2] % spread + lowest) & 0x7F
    for _ in range(choices.number()):
        at = choices.number(2) % len(plain)
        plain[at] = choices.number()
    return plain.tobytes()


def _runs(size: int, run_bytes: int) -> numpy.ndarray:
    """A page that ends at the trap, with a gap of four bytes before each run."""
    edges = [*range(0, size, run_bytes), size]
    first = address_of(_PAGE_ROOM) + _ROOM_BYTES - size - 4 * (len(edges) - 2)
    rows = [(first + at + 4 * n, 0, at, end - at) for n, (at, end) in enumerate(pairwise(edges))]
    return numpy.array(rows, numpy.int64)


def _room_with(plain: bytes, runs: numpy.ndarray) -> bytearray:
    room, start = bytearray([_FILLER]) * _ROOM_BYTES, address_of(_PAGE_ROOM)
    for address, _, at, length in runs.tolist():
        room[address - start : address - start + length] = plain[at : at + length]
    return room
