import random

from kvcached.backends import numa
from kvcached.core.memory.extents import NodeExtents

NODES = {0: range(40), 2: range(40, 70), 3: range(70, 100)}


def test_a_run_comes_from_its_node_whenever_that_has_room_and_no_page_is_lost():
    draw, extents, runs = random.Random(0), NodeExtents(100, NODES), []
    free = set(range(100))

    def fits(span, length):
        starts = range(span.start, span.stop - length + 1)
        return any(free.issuperset(range(start, start + length)) for start in starts)

    for _ in range(3000):
        if runs and draw.random() < 0.55:
            run = runs.pop(draw.randrange(len(runs)))
            extents.give(run.start, len(run))
            free.update(run)
            continue
        length, node = draw.choice([1, 3, 7, 45]), draw.choice([None, 0, 1, 2, 3])
        is_local, is_possible = (
            node in NODES and fits(NODES[node], length),
            fits(range(100), length),
        )
        starts = extents.take(length, draw.randint(1, 3), node)
        pages = set(range(starts.start, starts.stop))
        assert bool(starts) == is_possible
        assert pages <= free
        assert not is_local or pages <= set(NODES[node])
        free -= pages
        runs += [range(start, start + length) for start in starts]
        assert extents.free_pages == len(free)


def test_nodes_share_the_arena_by_their_memory():
    small, large = numa.Node(0, frozenset({0}), 100), numa.Node(1, frozenset({1}), 300)
    assert numa.divide(1003, 100, [small, large]) == [
        (small, range(200)),
        (large, range(200, 1003)),
    ]
    assert numa.divide(99, 100, [small, large]) == [(large, range(99))]
