from hypothesis import given
from hypothesis import strategies as st

from kvcached.core.flat import BlockHeap, BlockQueue
from kvcached.core.memory.extents import FreeExtents

blocks = st.integers(1, 15)


@given(st.lists(st.tuples(blocks, st.booleans())))
def test_a_queue_behaves_like_an_ordered_set(steps):
    queue, model = BlockQueue(16), []
    for block, is_append in steps:
        if block in model:
            model.remove(block)
        if is_append:
            model.append(block)
            queue.append(block)
        else:
            queue.discard(block)
        assert list(queue) == model
        assert [block for block in range(1, 16) if block in queue] == sorted(model)


@given(st.lists(st.tuples(blocks, st.none() | st.integers(-9, 9))))
def test_a_heap_always_shows_its_smallest_key(steps):
    heap, model = BlockHeap(16), {}
    for block, key in steps:
        if key is None:
            heap.discard(block)
            model.pop(block, None)
        else:
            heap.set(block, key)
            model[block] = key
        assert len(heap) == len(model)
        if model:
            top, key = heap.peek()
            assert key == model[top] == min(model.values())


@given(st.lists(st.integers(-20, 20).filter(bool)))
def test_holes_never_overlap_and_merge_back_into_one(steps):
    holes, taken = FreeExtents(64), []
    for step in steps:
        if step < 0 and taken:
            holes.give(*taken.pop(step % len(taken)))
        elif step > 0 and (starts := holes.take(step, 1 + step % 3)):
            taken += [(start, step) for start in starts]
        pages = [page for start, length in taken for page in range(start, start + length)]
        assert len(set(pages)) == len(pages) == 64 - holes.free_pages
    for extent in taken:
        holes.give(*extent)
    assert list(holes.take(64, 2)) == [0]


@given(st.lists(st.floats(allow_nan=False), max_size=30), st.integers(0, 31))
def test_runs_go_into_a_heap_and_out_of_a_queue_in_order(keys, count):
    blocks, heap, queue = range(1, len(keys) + 1), BlockHeap(31), BlockQueue(31)
    heap.add(blocks, [0.0, *keys])
    for key in sorted(keys):
        block, smallest = heap.peek()
        assert smallest == keys[block - 1] == key
        heap.discard(block)
    queue.extend(blocks)
    assert queue.take(count) == list(blocks[:count])
    assert list(queue) == [block for block in blocks if block in queue] == list(blocks[count:])


@given(st.lists(blocks, unique=True), st.lists(blocks))
def test_a_queue_says_which_of_a_run_it_held(held, run):
    queue = BlockQueue(16)
    queue.extend(held)
    assert queue.discard_all(run) == [block for block in dict.fromkeys(run) if block in held]
    assert list(queue) == [block for block in held if block not in run]
    assert not any(block in queue for block in run)
