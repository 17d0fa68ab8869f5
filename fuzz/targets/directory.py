"""Directory messages: updates applied to a real directory, and polls put to a real publisher."""

from collections.abc import Iterator

from fuzz.parts import FIRST_PUT_NS, LONG_SCOPE, SCOPE, Choices, digest, piece, round_trip
from kvcached.block import Tier
from kvcached.cluster.directory import Directory, Listing
from kvcached.cluster.publisher import Publisher
from kvcached.tuning import Tuning
from kvcached.wire import directory as wire
from kvcached.wire.directory import BUCKETS, GONE, RECORD_BYTES, Cursor, Kind, Poll, Update

_UPDATES, _POLL = range(2)
_BUDGET_BYTES = 6000
_MAX_UPDATES = 8
_KINDS = (
    Kind(0, 2, 64, SCOPE.model, SCOPE.pack()),
    Kind(2, 2, 4096, LONG_SCOPE.model, LONG_SCOPE.pack()),
    Kind(0, 1, 0, "", b""),
)


def _publisher() -> Publisher:
    publisher = Publisher("cluster", "node", Tuning(logged_changes=16))
    publisher.epoch, publisher.complete = 1, True
    for number in range(40):
        publisher.note(digest(number), _KINDS[number % 3], Tier.RAM, FIRST_PUT_NS)
    publisher.note(digest(0), _KINDS[0], GONE, FIRST_PUT_NS)
    return publisher


# Polls leave it as it is.
_PUBLISHER = _publisher()


def seeds() -> Iterator[bytes]:
    first = wire.bucket_of(wire.fingerprint(digest(1)))
    polls = [
        Poll("cluster", Cursor(), 500, range(first, first + 20)),
        Poll("cluster", Cursor(1, 0, 16, BUCKETS)),
        Poll("other", Cursor()),
    ]
    yield from (bytes([_POLL]) + wire.pack_poll(poll) for poll in polls)
    records = [wire.pack_record(digest(number), 0, Tier.SSD, number) for number in range(100)]
    updates = [
        *map(_PUBLISHER.update, polls),
        Update("cluster", "node", Cursor(1, 4, 99), kinds=[(1, None)], changes=b"".join(records)),
    ]
    yield bytes([_UPDATES]) + b"".join(b"\0" + piece(wire.pack_update(each)) for each in updates)
    yield from (bytes([_UPDATES, 1]) + piece(wire.pack_update(each)) for each in updates)


def check(data: bytes) -> None:
    choices = Choices(data)
    if choices.among(range(2)) == _UPDATES:
        _check_updates(choices)
    elif poll := round_trip(wire.unpack_poll, wire.pack_poll, choices.rest()):
        # A whole snapshot would cost a thousand other inputs their time.
        update = _PUBLISHER.update(Poll(poll.cluster, poll.cursor, 0, poll.buckets[:64]))
        assert wire.unpack_update(wire.pack_update(update)).cursor == update.cursor
        assert update.cursor.bucket <= BUCKETS


def _check_updates(choices: Choices) -> None:
    directory, listings = Directory(_BUDGET_BYTES), [Listing(), Listing()]
    for _ in range(_MAX_UPDATES):
        listing = choices.among(listings)
        if not (update := round_trip(wire.unpack_update, wire.pack_update, choices.piece())):
            break
        list(directory.apply(listing, update))
        assert listing.cursor == update.cursor
        assert directory.used_bytes <= _BUDGET_BYTES
        assert len(b"".join(listing.records.buckets)) == len(listing.records) * RECORD_BYTES
        for start in range(0, len(update.changes), 8 * RECORD_BYTES):
            fingerprint = update.changes[start : start + wire.FINGERPRINT_BYTES]
            for entry in listing.find(fingerprint, layer=0):
                assert entry.kind.layer == 0 and entry.tier is not Tier.REMOTE
        for kind in listing.kinds.values():
            packed = [scope.pack() for scope in directory.scopes(kind.model)]
            assert not kind.packed_scope or kind.packed_scope in packed
            assert not kind.packed_scope or directory.unsalted.of(kind.model)
    for listing in listings:
        directory.drop(listing)
    assert (len(directory), directory.used_bytes) == (0, 0), "a dropped listing left something"
