import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.address import Scope
from kvcached.block import Tier
from kvcached.cluster.directory import Directory, Listing
from kvcached.cluster.publisher import Publisher
from kvcached.cluster.records import Records
from kvcached.errors import FormatError, NewerFormat
from kvcached.tuning import Tuning
from kvcached.wire import directory as wire
from kvcached.wire.directory import BUCKETS, GONE, Kind, Poll, fingerprint

SCOPE = Scope(model="org/a", dtype="float16", block_size=16)


def kind(scope=SCOPE, layer=0, layers=4, size=4096):
    return Kind(layer, layers, size, scope.model, scope.pack())


def digest(number):
    return number.to_bytes(32, "little")


def publisher(blocks=(), **options):
    made = Publisher("test", "a", **options)
    for number in blocks:
        made.preload(digest(number), kind(), Tier.RAM, 0)
    made.complete = True
    return made


def poll(source, directory, listing, **options):
    request = wire.pack_poll(Poll("test", listing.cursor, **options))
    update = wire.unpack_update(wire.pack_update(source.update(wire.unpack_poll(request))))
    list(directory.apply(listing, update))
    return update


def follow(source, directory=None, listing=None, **options):
    directory = Directory(1 << 30) if directory is None else directory
    listing = listing or Listing()
    while poll(source, directory, listing, **options).more:
        pass
    return directory, listing


def held(listing, number, layer=0):
    return [(e.tier, e.kind.size) for e in listing.find(fingerprint(digest(number)), layer)]


def test_entries_give_tier_and_size_by_layer_range():
    source = publisher()
    source.note(digest(1), kind(layers=4, size=400), Tier.RAM, 0)
    source.note(digest(1), kind(layer=4, layers=2, size=200), Tier.SSD, 0)
    _, listing = follow(source)
    assert held(listing, 1, layer=3) == [(Tier.RAM, 400)]
    assert held(listing, 1, layer=4) == [(Tier.SSD, 200)]
    assert held(listing, 1, layer=6) == held(listing, 2) == []


@pytest.mark.parametrize("seed", range(6))
def test_followers_converge_through_churn_gaps_and_lost_replies(seed, monkeypatch):
    monkeypatch.setattr("kvcached.cluster.publisher._PAGE_BYTES", 256)
    monkeypatch.setattr("kvcached.cluster.publisher._KINDS_PER_UPDATE", 3)
    rng = random.Random(seed)
    source, truth = publisher(tuning=Tuning(logged_changes=20, changes_per_update=8)), {}
    directory, listing = Directory(1 << 30), Listing()
    for _ in range(300):
        for _ in range(rng.choice([0, 1, 5, 5, 5, 60])):
            number, tier = rng.randrange(200), rng.choice([GONE, Tier.RAM, Tier.SSD])
            size = truth.pop(number, (0, 4 * rng.randrange(1, 90)))[1]
            source.note(digest(number), kind(size=size), tier, 0)
            if tier:
                truth[number] = tier, size
        if rng.random() < 0.1:
            source.update(Poll("test", listing.cursor))
        else:
            poll(source, directory, listing)
    follow(source, directory, listing)
    assert {n: held(listing, n)[0] for n in range(200) if held(listing, n)} == truth
    assert len(directory) == len(source) == len(truth)


def test_a_short_gap_costs_only_its_changes():
    source = publisher(range(1000))
    directory, listing = follow(source)
    source.note(digest(5), kind(), GONE, 0)
    source.note(digest(6), kind(), Tier.RAM, 0)  # no news
    update = poll(source, directory, listing)
    assert (len(update.changes), update.page, update.more) == (wire.RECORD_BYTES, [], False)
    assert not source.has_news(Poll("test", listing.cursor))


def test_a_restart_replaces_the_listing():
    directory, listing = follow(publisher([1, 2]))
    follow(publisher([2, 3]), directory, listing)
    assert [number for number in range(5) if held(listing, number)] == [2, 3]


def test_a_snapshot_waits_for_the_preload_but_changes_do_not():
    source = Publisher("test", "a")
    source.preload(digest(1), kind(), Tier.SSD, 0)
    directory, listing = follow(source)
    source.note(digest(2), kind(), Tier.RAM, 0)
    source.preload(digest(3), kind(), Tier.SSD, 0)
    follow(source, directory, listing)
    assert [number for number in range(5) if held(listing, number)] == [2]
    source.complete = True
    follow(source, directory, listing)
    assert [number for number in range(5) if held(listing, number)] == [1, 2, 3]


def test_scopes_come_and_go_with_their_blocks():
    other = Scope(model="org/a", dtype="float32", block_size=16)
    source = publisher([1])
    source.note(digest(2), kind(other), Tier.RAM, 0)
    directory, listing = follow(source)
    assert set(directory.scopes("org/a")) == {SCOPE, other}
    source.note(digest(1), kind(), GONE, 0)
    follow(source, directory, listing)
    assert set(directory.scopes("org/a")) == {other}
    directory.drop(listing)
    assert (list(directory.scopes("org/a")), directory.used_bytes) == ([], 0)


def test_past_the_bound_the_largest_listing_forgets_its_oldest():
    directory = Directory(1 << 20)
    _, small = follow(publisher(range(100)), directory)
    _, large = follow(publisher(range(60_000)), directory)
    assert directory.used_bytes <= 1 << 20
    assert directory.forgotten == 60_100 - len(directory) > 20_000
    assert all(held(small, number) for number in range(100))
    oldest = sum(bool(held(large, number)) for number in range(1000))
    newest = sum(bool(held(large, number)) for number in range(59_000, 60_000))
    assert oldest < 100
    assert newest > 800


def test_countless_scopes_stay_within_the_bound():
    source = publisher()
    for salt in range(2000):
        scope = Scope(model="m", dtype="d", block_size=1, salt=f"{salt:1000}")
        source.note(digest(salt), kind(scope), Tier.RAM, 0)
    directory, listing = follow(source, Directory(1 << 20))
    assert directory.used_bytes <= 1 << 20
    assert all(held(listing, salt) for salt in range(2000))


@pytest.mark.parametrize("field", ["salt", "user"])
def test_more_scopes_than_kinds_hide_nothing(field, monkeypatch):
    for name, limit in (("MAX_SALTED_KINDS", 8), ("MAX_SCOPED_KINDS", 32), ("MAX_KINDS", 64)):
        monkeypatch.setattr(f"kvcached.cluster.publisher.{name}", limit)
    kinds = [kind(Scope(model="m", dtype="d", block_size=1, **{field: n})) for n in range(200)]
    source = publisher()
    for number, each in enumerate([*kinds, kind()]):
        source.note(digest(number), each, Tier.RAM, 0)
    directory, listing = follow(source)
    assert all(held(listing, number) for number in range(201))
    # Blocks that share a kind move and go as themselves, also once there is room again.
    for number, each in enumerate(kinds):
        source.note(digest(number), each, Tier.SSD, 0)
        assert len(source) == 201 - number
        source.note(digest(number), each, GONE, 0)
    follow(source, directory, listing)
    assert [number for number in range(201) if held(listing, number)] == [200]
    assert (list(listing.kinds.values()), directory.unsalted.of("m")) == ([kind()], [])


def test_blocks_that_cannot_be_listed_are_counted_and_logged_once(monkeypatch, caplog):
    monkeypatch.setattr("kvcached.cluster.publisher.MAX_KINDS", 4)
    source = publisher()
    for number in range(10):
        source.note(digest(number), kind(size=number + 1), Tier.RAM, 0)
    assert (len(source), source.unlisted) == (4, 6)
    assert caplog.text.count("peers are not told") == 1


def test_followers_can_split_a_listing_between_them():
    source = publisher(range(300))
    halves = range(BUCKETS // 2), range(BUCKETS // 2, BUCKETS)
    followers = [follow(source, buckets=half) for half in halves]
    for number in range(300, 400):
        source.note(digest(number), kind(), Tier.RAM, 0)
    for half, follower in zip(halves, followers, strict=True):
        follow(source, *follower, buckets=half)
    assert all(sum(len(held(part, n)) for _, part in followers) == 1 for n in range(400))


def test_another_cluster_learns_nothing():
    update = publisher([1]).update(Poll("other", wire.Cursor()))
    assert (update.cluster, update.kinds, update.changes, update.page) == ("test", (), b"", ())


def test_a_fingerprint_matches_only_at_the_start_of_a_record():
    records, wanted = Records(), bytes([0, 0, 2, 3, 4, 5, 6])
    records.apply(bytes(7) + wanted + bytes(2))
    assert len(records) == 1
    assert records.find(wanted) == []


def test_a_later_version_is_named():
    message = bytearray(wire.pack_poll(Poll("test", wire.Cursor())))
    message[4] += 1
    with pytest.raises(NewerFormat, match="version 2"):
        wire.unpack_poll(bytes(message))


def sample_messages():
    source = publisher(range(20))
    cursor = wire.Cursor(source.epoch, bucket=BUCKETS - 10)
    source.epoch = 7
    source.note(digest(50), kind(), Tier.RAM, 0)
    request = Poll("test", cursor._replace(epoch=7))
    return wire.pack_poll(request), wire.pack_update(source.update(request))


POLL, UPDATE = sample_messages()


@given(st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=3), st.integers(0, 3))))
def test_damaged_messages_are_refused_or_harmless(edits):
    def damaged(message):
        for position, inserted, removed in edits[:3]:
            position %= len(message)
            message = message[:position] + inserted + message[position + removed :]
        return message

    with contextlib.suppress(FormatError):
        wire.pack_update(publisher([1]).update(wire.unpack_poll(damaged(POLL))))
    with contextlib.suppress(FormatError):
        listing = Listing()
        list(Directory(1 << 20).apply(listing, wire.unpack_update(damaged(UPDATE))))
        held(listing, 50)
