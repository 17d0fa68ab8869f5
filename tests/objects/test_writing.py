"""What is written and when, `save`, the cap and expiry."""

import trio

from kvcached.abc import Use
from kvcached.wire.local import BENCH_MODEL
from tests.disk.rig import BLOCK_BYTES
from tests.objects.rig import SURVEY_SECONDS, Chain, node

CAP_BYTES = 320 * BLOCK_BYTES


async def held(bucket, *chains, **options):
    """How far a fresh node matches each."""
    async with node(bucket, **options) as fresh:
        return [fresh.match(chain.addresses) for chain in chains]


async def test_chains_are_written_unasked_once_and_together(autojump_clock, bucket):
    first, second = Chain(count=8), Chain(start=100)
    async with node(bucket) as writer:
        writer.store_chain(first, slice(4))
        writer.store_chain(second)
        writer.store_chain(first, slice(4, 8))
        writer.store_chain(Chain(BENCH_MODEL))
        await trio.sleep(4)
        assert (bucket.calls["write"], writer.stats().object_blocks) == (1, 12)
    async with node(bucket) as other:
        other.store_chain(Chain(count=10))
        await trio.sleep(4)
        assert other.stats().object_blocks == 14
    assert await held(bucket, Chain(count=10), second) == [10, 4]


async def test_guests_and_chains_without_a_head_are_not_written(autojump_clock, bucket):
    lodged, headless, window = Chain("lodged"), Chain("headless"), Chain("window", needs="none")
    async with node(bucket) as writer:
        guests = list(map(writer.store.catalog.resolve, writer.store_chain(lodged)))[2:]
        writer.store.make_guests(guests, 0, trio.current_time())
        writer.store_chain(headless, slice(1, 4))
        writer.store_chain(window, slice(1, 4))
        await trio.sleep(4)
        assert writer.stats().object_blocks == 2 + 3
    async with node(bucket) as reader:
        assert await reader.get(lodged) == [*lodged.blocks[:2], None, None]
        assert await reader.get(window) == [None, *window.blocks[1:]]


async def test_an_expired_head_is_written_again_when_its_chain_is_read(autojump_clock, bucket):
    chain = Chain()
    async with node(bucket, ttl_seconds=100) as writer:
        await writer.save(chain, slice(2))
        await trio.sleep(60)
        await writer.save(chain, slice(2, 4))
        await trio.sleep(40 + SURVEY_SECONDS)
        assert (len(bucket.packs()), await held(bucket, chain)) == (1, [0])
        await writer.read(chain.addresses)
        await trio.sleep(4)
        assert (writer.stats().object_blocks, await held(bucket, chain)) == (4, [4])


async def test_a_pack_is_a_miss_from_its_expiry_even_if_it_cannot_be_deleted(
    autojump_clock, bucket
):
    chain = Chain()
    async with node(bucket) as writer:
        await writer.save(chain)
    async with node(bucket, ttl_seconds=5) as reader:
        bucket.failing = {"delete"}
        assert reader.match(chain.addresses) == 4
        await trio.sleep(4.6)
        assert await reader.get(chain) == [None] * 4


async def test_a_stalled_upload_pins_nothing_and_puts_go_on(autojump_clock, bucket):
    async with node(bucket, ram_blocks=16) as writer:
        bucket.seconds["write"] = 1e6
        for number in range(30):
            writer.store_chain(Chain(start=100 * number, count=16))
            await trio.sleep(3.5)
            assert not writer.store.arena.pinned_bytes
        assert bucket.calls["write"] and writer.stats().object_state == "read-only"


async def test_save_takes_blocks_from_ram_and_the_ssd_and_is_no_use_of_them(autojump_clock, bucket):
    chain, uses = Chain(count=8), []
    async with node(bucket, has_ssd=True) as writer:
        store, tokens = writer.store, writer.store_chain(chain)
        blocks = list(map(store.catalog.resolve, tokens))
        await writer.tiers.flush(5)
        store.evict(blocks[:3:-1], trio.current_time())
        store.remove(blocks[-1:], trio.current_time())
        store.use_listeners.append(lambda use, *_: uses.append(Use(use)))
        assert await writer.tiers.objects.save(tokens) == tokens[:-1]
        assert not uses
    async with node(bucket) as reader:
        assert await reader.get(chain) == [*chain.blocks[:-1], None]


async def test_overlapping_saves_write_each_block_once(autojump_clock, bucket):
    async with node(bucket) as writer:
        tokens, bucket.seconds["write"] = writer.store_chain(Chain(count=8)), 0.3

        async def save(part):
            assert await writer.tiers.objects.save(part) == part

        async with trio.open_nursery() as nursery:
            for part in (tokens[:5], tokens, tokens[2:]):
                nursery.start_soon(save, part)
        assert writer.stats().object_blocks == 8


async def test_a_cancelled_save_leaves_its_blocks_to_the_next(autojump_clock, bucket):
    async with node(bucket) as writer:
        tokens, bucket.seconds["write"] = writer.store_chain(Chain()), 0.5
        with trio.move_on_after(0.1) as scope:
            await writer.tiers.objects.save(tokens)
        assert scope.cancelled_caught and not bucket.packs()
        assert await writer.tiers.objects.save(tokens) == tokens


async def test_save_sits_out_a_short_failure_and_vouches_for_nothing_in_a_long_one(
    autojump_clock, bucket
):
    async def mend():
        await trio.sleep(0.5)
        bucket.failing = set()

    async with node(bucket) as writer, trio.open_nursery() as nursery:
        bucket.failing = {"write"}
        nursery.start_soon(mend)
        await writer.save(saved := Chain("saved"))
        bucket.failing = {"write"}
        old, new = writer.store_chain(saved), writer.store_chain(Chain("new"))
        assert await writer.tiers.objects.save(old + new) == old
        bucket.failing = {"write", "list"}
        await trio.sleep(3)
        assert await writer.tiers.objects.save(old + new) == []


async def test_save_notices_that_another_node_deleted_its_blocks(autojump_clock, bucket):
    async with node(bucket) as writer:
        await writer.save(chain := Chain())
        await trio.sleep(5)
        bucket.objects.clear()
        await writer.save(chain)
    assert await held(bucket, chain) == [4]


async def flood(bucket, model, chains):
    async with node(bucket, cap_bytes=CAP_BYTES) as writer:
        for number in range(chains):
            await writer.save(Chain(model, 16, start=100 * number))
            await trio.sleep(0.01)


async def test_one_writer_never_exceeds_the_cap_and_the_oldest_go(autojump_clock, bucket):
    await flood(bucket, "m", 60)
    assert 0.85 * CAP_BYTES < bucket.peak_bytes <= CAP_BYTES
    ends = Chain("m", 16), Chain("m", 16, start=5900)
    assert await held(bucket, *ends, cap_bytes=CAP_BYTES) == [0, 16]


async def test_each_further_writer_may_exceed_it_by_a_sixteenth_for_a_moment(
    autojump_clock, bucket
):
    async with trio.open_nursery() as nursery:
        for model in "abc":
            nursery.start_soon(flood, bucket, model, 40)
    assert bucket.peak_bytes <= CAP_BYTES * 18 / 16
    async with node(bucket, cap_bytes=CAP_BYTES):
        assert 0.85 * CAP_BYTES < sum(map(len, bucket.packs().values())) <= CAP_BYTES


async def test_the_cap_spares_an_old_head_that_a_new_tail_needs(autojump_clock, bucket):
    growing, finished = Chain("growing", 30), Chain("finished", 2)
    async with node(bucket, cap_bytes=CAP_BYTES) as writer:
        await writer.save(finished)
    for turn in range(5):
        async with node(bucket, cap_bytes=CAP_BYTES) as writer:
            await writer.save(growing, slice(6 * turn, 6 * turn + 6))
        await flood(bucket, f"other {turn}", 8)
    assert await held(bucket, growing, finished, cap_bytes=CAP_BYTES) == [30, 0]
