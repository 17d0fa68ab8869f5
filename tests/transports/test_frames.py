import struct
from contextlib import suppress

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.abc import Address, BlockMeta, FormatError
from kvcached.address import Scope
from kvcached.errors import NewerFormat
from kvcached.wire import cognitora, frame

SCOPE = Scope(model="org/model", dtype="float16", block_size=16)
META = BlockMeta(Address(b"d" * 32, 3), 2, 4096, 7, b"p" * 32, SCOPE, 11)

digests = st.binary(min_size=32, max_size=32)
addresses = st.builds(Address, digests, st.integers(0, 2**32 - 1))
metas = st.builds(
    BlockMeta,
    addresses,
    st.just(1),
    st.integers(1, 1 << 19),
    st.integers(0, 2**64 - 1),
    st.none() | digests,
    st.just(SCOPE),
    st.integers(0, 2**63 - 1),
)
frames = st.one_of(
    st.builds(frame.Fetch, st.lists(addresses)),
    st.builds(frame.Blocks, st.lists(metas, min_size=1, max_size=8)),
    st.builds(frame.Taken, st.lists(st.booleans())),
    st.builds(frame.Message, st.binary()),
    st.builds(frame.Refusal, st.text(max_size=100)),
    st.sampled_from([frame.Push(), frame.End()]),
)


@given(frames)
def test_frames_survive_the_wire(original):
    assert frame.decode(frame.encode(original)) == original


@given(frames, st.data())
def test_a_cut_frame_is_a_format_error(original, data):
    raw = frame.encode(original)
    with pytest.raises(FormatError):
        frame.decode(raw[: data.draw(st.integers(0, len(raw) - 1))])


@given(frames, st.data())
def test_damage_raises_nothing_but_format_errors(original, data):
    raw = bytearray(frame.encode(original))
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= data.draw(st.integers(1, 255))
    with suppress(FormatError):
        decoded = frame.decode(bytes(raw))
        assert frame.decode(frame.encode(decoded)) == decoded or isinstance(decoded, frame.Refusal)


def test_the_layout_is_fixed():
    expected = b"KV\1\1" + struct.pack("<IQ", 36, 0) + b"d" * 32 + b"\3\0\0\0"
    assert frame.encode(frame.Fetch([META.address])) == expected


@pytest.mark.parametrize("op", frame.Op)
def test_lengths_are_refused_from_the_prefix_alone(op):
    for lengths in ((2**32 - 1, 0), (0, (1 << 30) + 1)):
        with pytest.raises(FormatError, match="too long"):
            frame.decode_prefix(b"KV\1" + struct.pack("<BIQ", op, *lengths))


def test_a_later_version_is_told_apart():
    with pytest.raises(NewerFormat):
        frame.decode(b"KV\2" + frame.encode(frame.End())[3:])


@pytest.mark.parametrize("blocks", [[], [META] * 257, [attrs.evolve(META, size=3 << 20)] * 2])
def test_batches_have_limits(blocks):
    with pytest.raises(FormatError):
        frame.decode(frame.encode(frame.Blocks(blocks)))


@given(st.lists(st.sampled_from([2, 1 << 20, 3 << 20, 9 << 20])), st.integers(0, 600))
def test_batches_cover_every_block_and_decode(sizes, tiny):
    blocks = [attrs.evolve(META, size=size) for size in sizes + [2] * tiny]
    parts = [blocks[part] for part in frame.batches(meta.size for meta in blocks)]
    decoded = [frame.decode(frame.encode(frame.Blocks(part))) for part in parts]
    assert [meta for each in decoded for meta in each.metas] == blocks


@given(st.sampled_from(cognitora.Op), addresses, st.integers(0, 51), st.integers(0, 255))
def test_old_headers_decode_exactly_or_not_at_all(op, address, position, value):
    raw = bytearray(cognitora.encode(cognitora.Header(op, address)))
    raw[position] = value
    with suppress(FormatError):
        assert cognitora.encode(cognitora.decode(bytes(raw))) == raw
