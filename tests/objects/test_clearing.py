"""`clear` and the age limit, with nodes that know one another only through the bucket."""

import pytest
import trio

from kvcached.errors import KvcachedError
from kvcached.wire.objects import MARKS
from kvcached.wire.selector import EVERYTHING, Selector
from tests.objects.rig import SURVEY_SECONDS, Chain, node


async def clear(rig, selector=EVERYTHING):
    await rig.tiers.clear(selector, 5, "a test")


def marks_files(bucket):
    return [name for name in bucket.objects if name.startswith(MARKS)]


@pytest.mark.parametrize(
    ("selector", "left"),
    [(EVERYTHING, ""), (Selector("a"), "z"), (Selector.of(None, "salt", "s"), "x")],
)
async def test_a_clear_removes_what_it_names_for_every_node(autojump_clock, bucket, selector, left):
    chains = {"x": Chain("a"), "y": Chain("a", salt="s"), "z": Chain("b", salt="s")}
    async with node(bucket) as clearer:
        async with node(bucket) as writer:
            for chain in chains.values():
                await writer.save(chain)
        async with node(bucket) as other:
            await clear(clearer, selector)
            assert len(bucket.packs()) == len(left)
            async with node(bucket) as fresh:
                for name, chain in chains.items():
                    wanted = chain.blocks if name in left else [None] * 4
                    for reader in (clearer, other, fresh):
                        assert await reader.get(chain) == wanted


async def test_a_node_that_keeps_its_copies_cannot_bring_them_back(autojump_clock, bucket):
    chain = Chain()
    async with node(bucket) as clearer, node(bucket) as holder:
        tokens, bucket.seconds["write"] = holder.store_chain(chain), 1

        async def save():
            assert await holder.tiers.objects.save(tokens) == []

        async with trio.open_nursery() as nursery:
            nursery.start_soon(save)
            await trio.sleep(0.5)
            bucket.seconds.clear()
            await clear(clearer)
        assert bucket.calls["write"] == 2 and not bucket.packs()
        await save()
        assert await holder.get(chain) == chain.blocks
        assert bucket.calls["write"] == 2


async def test_a_cleared_pack_that_lands_late_is_refused_and_deleted(autojump_clock, bucket):
    chain = Chain()
    async with node(bucket) as clearer:
        await clearer.save(chain)
        late = bucket.packs()
        await clear(clearer)
    bucket.place(*late.popitem())
    async with node(bucket) as fresh:
        assert (await fresh.get(chain), bucket.packs()) == ([None] * 4, {})


async def test_clocks_that_differ_neither_spare_old_blocks_nor_refuse_new_ones(
    autojump_clock, bucket
):
    async with node(bucket) as clearer, node(bucket, ahead_seconds=-600) as slow:
        async with node(bucket, ahead_seconds=600) as fast:
            await fast.save(Chain())
        await clear(clearer)
        assert not bucket.packs()
        await trio.sleep(SURVEY_SECONDS)
        await slow.save(Chain())


@pytest.mark.parametrize("call", ["list", "write", "delete"])
async def test_a_clear_that_fails_says_so_and_is_finished_later(autojump_clock, bucket, call):
    chain = Chain()
    async with node(bucket) as clearer:
        await clearer.save(chain)
        bucket.failing = {call}
        with pytest.raises(KvcachedError, match=r"object store may still hold them.*throttling"):
            await clear(clearer)
        assert await clearer.get(chain) == [None] * 4
        bucket.failing = set()
        await trio.sleep(SURVEY_SECONDS)
        assert not bucket.packs() and len(marks_files(bucket)) == 1


async def test_clears_at_once_lose_no_mark_and_end_in_one_file(autojump_clock, bucket):
    models = "abcdef"
    async with node(bucket) as holder, node(bucket) as one, node(bucket) as two:
        for model in models:
            await holder.save(Chain(model))
        packs, bucket.seconds = bucket.packs(), {"write": 0.1, "read": 0.07, "delete": 0.05}
        async with trio.open_nursery() as nursery:
            for model, clearer in zip(models[:-1], [one, two] * 3, strict=False):
                nursery.start_soon(clear, clearer, Selector(model))
                await trio.sleep(0.04)
        await clear(one, Selector("none"))
    assert len(marks_files(bucket)) == 1
    for pack in packs.items():
        bucket.place(*pack)
    async with node(bucket) as fresh:
        assert [fresh.match(Chain(model).addresses) for model in models] == [0] * 5 + [4]


async def test_damaged_marks_count_as_a_clear_of_all_that_came_before(autojump_clock, bucket):
    before, after = Chain("before"), Chain("after")
    async with node(bucket) as writer:
        await writer.save(before)
        await clear(writer, Selector("other"))
        await writer.save(after)
    bucket.flip(*marks_files(bucket), 30)
    async with node(bucket) as fresh:
        assert [fresh.match(chain.addresses) for chain in (before, after)] == [0, 4]


async def test_marks_of_a_later_release_stop_the_tier_and_are_left(autojump_clock, bucket):
    async with node(bucket) as writer:
        await clear(writer)
        await writer.save(chain := Chain())
    bucket.objects[marks_files(bucket)[0]] = b'{"version": 99}'
    before = dict(bucket.objects)
    async with node(bucket) as old:
        assert (old.match(chain.addresses), bucket.objects) == (0, before)
        assert "upgrade" in old.stats().object_trouble


async def test_a_clear_by_salt_warns_of_objects_whose_engine_hides_it(autojump_clock, bucket):
    async with node(bucket) as writer:
        await writer.save(Chain("opaque", engine="sglang 1"))
    async with node(bucket) as clearer:
        with pytest.raises(KvcachedError, match="by model alone 'opaque'"):
            await clear(clearer, Selector.of(None, "salt", "s"))


async def test_the_age_limit_counts_from_the_first_put_and_erases(autojump_clock, bucket):
    chain = Chain()
    async with node(bucket) as writer:
        bucket.failing = {"write"}
        tokens = writer.store_chain(chain)
        await trio.sleep(50)
        bucket.failing = set()
        await trio.sleep(30)
        assert await writer.tiers.objects.save(tokens) == tokens
    async with node(bucket, max_age=100) as reader:
        assert await reader.get(chain) == chain.blocks
        await trio.sleep(19.5)
        assert await reader.get(chain) == [None] * 4
        await trio.sleep(SURVEY_SECONDS)
        assert not bucket.packs()
