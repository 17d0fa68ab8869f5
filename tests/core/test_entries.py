"""The table's operations on many entries must agree with those on one."""

import numpy as np
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from kvcached.core.entries import Entries
from kvcached.core.flat import blank
from kvcached.wire.table import IN_SSD, Layout

# With so few buckets, most entries share one.
LAYOUT = Layout(capacity=512, buckets=16)
DIGESTS = [number.to_bytes(32, "big") for number in range(80)]
ADDRESSES = [(digest, layer) for digest in DIGESTS for layer in (0, 3)]
PARTS = st.builds(
    lambda dice, count: dice.sample(ADDRESSES, count),
    st.randoms(use_true_random=True),
    st.sampled_from([0, 1, 5, 90]),
)


@seed(0)
@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(PARTS, PARTS), max_size=5))
def test_entries_are_found_until_they_are_unlinked(rounds):
    table, known = Entries(LAYOUT, blank(LAYOUT.total_bytes)), {}
    for added, removed in rounds:
        layers = np.array([layer for _, layer in added], np.intp)
        found = table.entries_at([digest for digest, _ in added], layers).tolist()
        for address, entry in zip(added, found, strict=True):
            assert known.setdefault(address, entry) == entry == table.entry_at(*address)
            table.tiers[entry] = IN_SSD * (address[1] == 3)
        table._unlink([known.pop(address) for address in removed if address in known])

        assert len(table) == len(set(known.values())) == len(known)
        for digest in DIGESTS:
            wanted = {known.get((digest, layer)) for layer in (0, 3)} - {None}
            assert set(table.entries_of(digest)) == wanted
        stored = [at for at, digest in enumerate(DIGESTS) if (digest, 3) in known]
        assert sorted(table.stored_positions(DIGESTS)) == stored
