"""What the targets share: reading choices from an input, common properties, and sample blocks."""

import tracemalloc
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar
from unittest import mock

import trio
from trio.testing import MockClock

from kvcached.address import Address, Scope
from kvcached.block import BlockMeta, checksum
from kvcached.errors import FormatError

T = TypeVar("T")

SCOPE = Scope(model="org/model", dtype="bfloat16", block_size=16)
LONG_SCOPE = Scope(model="org/größer", dtype="fp8", block_size=2, rank=1, revision="r" * 150)
FIRST_PUT_NS = 1_700_000_000 * 10**9

# Of what a parser may allocate: its error, its buffers, and Python's objects for each input byte.
_SPARE_BYTES = 2 << 20
_BYTES_A_BYTE = 128
_PATIENCE_SECONDS = 3600


class Choices:
    """An input, read as a series of decisions. Past its end, every byte is 0."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        return self._data[start : self._position]

    def number(self, size: int = 1) -> int:
        return int.from_bytes(self.take(size), "little")

    def among(self, options: Sequence[T]) -> T:
        return options[self.number() % len(options)]

    def piece(self) -> bytes:
        """What `piece` made."""
        return self.take(self.number(2))

    def rest(self) -> bytes:
        return self.take(len(self._data))


def piece(raw: bytes) -> bytes:
    return len(raw).to_bytes(2, "little") + raw


def chunks(raw: bytes, pattern: bytes) -> Iterator[bytes]:
    """`raw`, cut into the lengths that `pattern` gives over and over."""
    start, lengths = 0, [1 + length for length in pattern or b"\0"]
    while start < len(raw):
        for length in lengths:
            yield raw[start : start + length]
            start += length


def parse(parser: Callable[[bytes], T], raw: bytes) -> T | None:
    """None if the parser says `FormatError`. A length in `raw` must not make it allocate."""
    tracemalloc.start()
    try:
        return parser(raw)
    except FormatError as error:
        assert str(error), "an error that names no cause"
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= _SPARE_BYTES + _BYTES_A_BYTE * len(raw), f"{len(raw)} bytes took {peak}"


def round_trip(decode: Callable[[bytes], T], encode: Callable[[T], bytes], raw: bytes) -> T | None:
    """`parse`. What it accepts must also encode, and come back the same."""
    value = parse(decode, raw)
    if value is not None:
        assert decode(encode(value)) == value, f"{value!r} changed in a round trip"
    return value


def run(main: Callable[[], Awaitable[None]]) -> None:
    """Run on a clock that skips every wait, so that a hang shows at once."""

    async def bounded() -> None:
        with trio.fail_after(_PATIENCE_SECONDS):
            await main()

    async def at_once(function: Callable[..., T], *args: object, **options: object) -> T:
        await trio.lowlevel.checkpoint()
        return function(*args)

    # The clock would skip a wait for a thread too.
    with mock.patch("trio.to_thread.run_sync", at_once):
        trio.run(bounded, clock=MockClock(autojump_threshold=0))


def digest(number: int) -> bytes:
    return bytes([number]) * 32


def payload(number: int, size: int) -> bytes:
    return bytes([number]) * size


def sample_meta(number: int, size: int = 64, scope: Scope = SCOPE) -> BlockMeta:
    """Block `number` of a chain that starts at 1. Its bytes are its `payload`."""
    parent = digest(number - 1) if number > 1 else None
    check = checksum(payload(number, size))
    return BlockMeta(Address(digest(number)), 2, size, check, parent, scope, FIRST_PUT_NS + number)
