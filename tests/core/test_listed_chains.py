"""The chains of blocks that a start-up finds on the SSD, in any order."""

from hypothesis import given
from hypothesis import strategies as st

from kvcached import Scope
from kvcached.block import PAGE_BYTES
from kvcached.core.admission import Admission
from kvcached.core.store import Limits, Store
from kvcached.policies.lru import LruPolicy
from kvcached.wire.record_columns import Record, Records

FULL = Scope(model="m", dtype="uint8", block_size=1)
WINDOW = Scope(model="m", dtype="uint8", block_size=1, needs="none")
COUNT = 70
DIGESTS = FULL.digests(range(COUNT + 1))

positions = st.integers(0, COUNT - 1)
orders = st.permutations(range(COUNT))
batch_sizes = st.integers(1, COUNT)


def listed(parents, order, batch_size, windows=()):
    """`parents` has a position or None for each block. The last digest is stored nowhere."""
    limits = Limits(16 * PAGE_BYTES, ssd_bytes=1 << 30, gpu_blocks=0)
    store = Store(limits, LruPolicy)
    store.begin_listing()
    blocks = {}
    for start in range(0, COUNT, batch_size):
        part, records = order[start : start + batch_size], []
        for at in part:
            parent = None if parents[at] is None else DIGESTS[parents[at]]
            scope = WINDOW if at in windows else FULL
            records.append(Record(0, 1, 0, DIGESTS[at], 0, 1, 64, 0, 1, parent, scope))
        run = Admission(store).admit_records(Records.of(records), 0, 1, 0.0)
        blocks.update(zip(part, run, strict=True))
    return store, [blocks[at] for at in range(COUNT)]


@given(st.dictionaries(positions, st.none() | positions), st.sets(positions), orders, batch_sizes)
def test_each_block_finds_its_parent_and_each_parent_its_children(forks, windows, order, size):
    parents = [COUNT, *range(COUNT - 1)]
    for at, parent in forks.items():
        parents[at] = parent if parent is None or parent < at else COUNT
    store, blocks = listed(parents, order, size, windows)
    catalog = store.catalog
    entries = [*blocks, catalog.entry_at(DIGESTS[COUNT], 0)]
    for at, block in enumerate(blocks):
        assert catalog.parents[block] == (0 if parents[at] is None else entries[parents[at]])
        assert catalog.needs[block] == (0 if at in windows else catalog.parents[block])
    # Each that leaves must leave its siblings linked.
    for gone in order:
        for at, entry in enumerate(blocks):
            wanted = [blocks[child] for child in range(COUNT) if parents[child] == at]
            assert sorted(catalog.children(entry)) == sorted(wanted)
        catalog.disown(blocks[gone])
        parents[gone] = None


@given(st.dictionaries(positions, positions), orders, batch_sizes)
def test_a_cycle_of_parents_is_cut_in_one_place(forks, order, size):
    parents = [forks.get(at, (at - 1) % COUNT) for at in range(COUNT)]
    store, blocks = listed(parents, order, size)
    up = store.catalog.parents
    for at, block in enumerate(blocks):
        above = blocks[parents[at]]
        assert up[block] in (0, above)
        for _ in range(COUNT):
            above = up[above] or above
        assert not up[above]
        assert up[block] or above == block
