"""The block socket's stream in both directions, and the nodes' commands and offers."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, get_args

import msgspec

from fuzz.parts import SCOPE, Choices, chunks, digest, parse, round_trip
from fuzz.values import build
from kvcached.errors import FormatError
from kvcached.wire import commands, local, pool
from kvcached.wire.selector import Selector

_DECODERS = local.REQUESTS, local.REPLIES
_STREAM, _BODY, _COMMAND, _POOL = range(4)
_PATTERN_BYTES = 4


def seeds() -> Iterator[bytes]:
    for side, decoder in enumerate(_DECODERS):
        for kind in get_args(decoder.type):
            packed = local.pack(build(kind, Choices(bytes(range(1, 99)))))
            yield bytes([_STREAM, side, 0, 2, 30, 7]) + 2 * packed
            yield bytes([_BODY, side]) + packed[4:]
    stats = local.StatsReply({"peers": [{"rate": 1.5, "scope": SCOPE.pack(), "idle": None}]})
    yield bytes([_BODY, 1]) + local.pack(stats)[4:]
    marks: commands.MarkList = [(None, 5), ("org/model", 1 << 61)]
    salt = Selector.of("org/model", "salt", "s")
    for command in (
        commands.ShareMarks("cluster", marks, commands.REVISION, [(salt, 7)], "node", salt),
        commands.MarksTaken("cluster", marks, 9, True, 3, "", commands.REVISION, [(salt, 7)]),
        commands.ShareMarks("cluster", marks),
        commands.MarksTaken("cluster", marks, 9, True, 3, "the disk is full"),
        commands.DropBenchBlocks("cluster", [digest(1)]),
        commands.Dropped("cluster"),
    ):
        yield bytes([_COMMAND]) + commands.pack(command)
    for message in (
        pool.Offer("cluster", "node", 7, [pool.Offered(digest(1), 0, 4096, 1.5)], False, 9.0),
        pool.Retain("cluster", "node", 8, [digest(1), digest(2)], 3, 60.0),
        pool.Reply(False, [True, False], pool.Room(1 << 30, 2.5, 4096), "it is busy"),
    ):
        yield bytes([_POOL, isinstance(message, pool.Reply)]) + pool.pack(message)


def check(data: bytes) -> None:
    choices = Choices(data)
    kind = choices.among(range(4))
    if kind == _POOL:
        if choices.among([True, False]):
            round_trip(partial(pool.unpack, kind=pool.Request), pool.pack, choices.rest())
        else:
            round_trip(partial(pool.unpack, kind=pool.Reply), pool.pack, choices.rest())
        return
    if kind == _COMMAND:
        round_trip(partial(commands.unpack, kind=commands.Message), commands.pack, choices.rest())
        return
    decoder = choices.among(_DECODERS)
    pattern = choices.take(_PATTERN_BYTES) if kind == _STREAM else b"\xff"
    raw = choices.rest()
    if kind == _BODY:
        raw = len(raw).to_bytes(4, "little") + raw
    whole = parse(lambda stream: _read(decoder, [stream]), raw)
    assert whole is not None
    assert _read(decoder, chunks(raw, pattern)) == whole, "chunking made a difference"
    packed = [each for each in whole if isinstance(each, bytes)]
    assert _read(decoder, packed) == packed, "a message changed in a round trip"


def _read(decoder: msgspec.msgpack.Decoder[Any], pieces: Iterable[bytes]) -> list[bytes | str]:
    """Each message, packed again so that NaN equals itself, and then any error."""
    parser = local.Parser(decoder)
    read: list[bytes | str] = []
    try:
        for piece in pieces:
            parser.feed(piece)
            while (message := parser.next()) is not None:
                read.append(local.pack(message))
    except FormatError as error:
        read.append(str(error))
    return read
