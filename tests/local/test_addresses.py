from hypothesis import given
from hypothesis import strategies as st

from kvcached.address import Address
from kvcached.services.api.local.addresses import LongRead

requests = st.tuples(st.lists(st.sampled_from([b"a", b"b", b"c"]), max_size=5), st.integers(0, 1))


@given(st.lists(requests))
def test_a_request_gets_its_own_addresses_whatever_came_before(series):
    read = LongRead()
    for digests, layer in series:
        assert read.addresses(digests, layer) == [Address(digest, layer) for digest in digests]


def test_the_rest_of_a_read_is_not_made_again():
    read = LongRead()
    first = read.addresses([b"a", b"b", b"c"], 0)
    assert read.addresses([b"c", b"d"], 0)[0] is first[2]
