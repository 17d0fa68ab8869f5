import struct

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.address import MAX_SCOPE_BYTES, Address, Scope
from kvcached.block import BlockMeta, checksum
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire import kvb
from kvcached.wire.meta import pack_meta

SCOPE = Scope(model="m", dtype="d", block_size=1)
META = BlockMeta(Address(b"D" * 32, 2), 4, 4000, 0x0807060504030201, b"P" * 32, SCOPE, 9)


def sealed(body):
    body = body.ljust(4080, b"\0")
    return b"\x89KVB\r\n\x1a\n" + struct.pack("<Q", checksum(body)) + body


def test_the_layout_is_the_documented_one():
    scope = SCOPE.pack()
    fields = struct.pack("<IIQQq?", 2, 4, 4000, META.checksum, 9, True)
    meta = b"D" * 32 + fields + b"P" * 32 + struct.pack("<H", len(scope)) + scope
    page = sealed(struct.pack("<II", 1, len(meta)) + meta)
    assert kvb.pack_header(META) == page
    assert kvb.unpack_header(page) == META


def test_the_largest_scope_fits():
    model = "m" * (MAX_SCOPE_BYTES - len(SCOPE.pack()) + 1)
    meta = attrs.evolve(META, scope=Scope(model=model, dtype="d", block_size=1))
    assert kvb.unpack_header(kvb.pack_header(meta)) == meta


def test_every_flipped_bit_is_damage_and_never_a_newer_version():
    page = bytearray(kvb.pack_header(META))
    for offset in range(len(page)):
        page[offset] ^= 2
        with pytest.raises(FormatError) as caught:
            kvb.unpack_header(page)
        assert caught.type is FormatError and not kvb.describes(page, pack_meta(META))
        page[offset] ^= 2


def test_a_newer_version_is_recognised():
    with pytest.raises(NewerFormat, match="version 2"):
        kvb.unpack_header(sealed(struct.pack("<I", 2) + b"anything"))


@pytest.mark.parametrize(
    "change",
    [
        {"address": Address(b"D" * 31 + b"E", 2)},
        {"address": Address(b"D" * 32, 3)},
        {"layers": 2},
        {"size": 4004},
        {"checksum": META.checksum + (1 << 63)},
    ],
)
def test_a_header_describes_only_its_own_block(change):
    assert kvb.describes(kvb.pack_header(META), pack_meta(META))
    assert not kvb.describes(kvb.pack_header(META), pack_meta(attrs.evolve(META, **change)))


@given(st.binary(max_size=100), st.integers(0, 5000))
def test_sealed_nonsense_raises_only_format_errors(body, length):
    with pytest.raises(FormatError):
        kvb.unpack_header(sealed(struct.pack("<II", 1, length) + body))
