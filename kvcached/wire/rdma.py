"""What RDMA peers say: set-up messages over QUIC, then the usual frames on a queue pair.

    set-up     Hello                  ->  Welcome
               Goodbye                ->  nothing
    fetch      Fetch                  ->  Blocks* End
    push       Push Blocks* End

One SEND carries one frame. In place of its body, `Blocks` has a `Grant` for each block, with which
the other side READs it. That side answers each `Blocks` with a `Taken`, which ends those grants.
While a long block is being read, an empty `Taken` shows progress.
"""

import struct
from collections.abc import Iterator, Sequence
from ipaddress import IPv6Address
from typing import NamedTuple

from kvcached.address import ADDRESS_BYTES, MAX_SCOPE_BYTES
from kvcached.block import BlockMeta
from kvcached.errors import FormatError, NewerFormat
from kvcached.wire import frame
from kvcached.wire.meta import MAX_META_BYTES

VERSION = 1
MAGIC = b"\xffrdma"
NO_PAIR = "no RDMA pair"
"""How the reason starts when a `Hello` is refused."""
MESSAGE_BYTES = 16 << 10
FETCH_ADDRESSES = (MESSAGE_BYTES - frame.PREFIX_BYTES) // ADDRESS_BYTES
READ_BYTES = 1 << 20
"""The longest READ. A reader may send one empty `Taken` for each."""
_WINDOW_FRAMES = 6
_WINDOW_BYTES = 32 << 20

# magic, version, kind, token, whether the sender lends
_SETUP = struct.Struct("<5sBBQ?")
_PAIR = struct.Struct("<16sH?BBII")
_GRANT = struct.Struct("<QI")
_HELLO, _WELCOME, _GOODBYE = 1, 2, 3
_ENTRY_BYTES = 2 + MAX_META_BYTES - MAX_SCOPE_BYTES + _GRANT.size


class PairAddress(NamedTuple):
    """All that the other side needs in order to connect to a queue pair."""

    gid: IPv6Address
    lid: int
    infiniband: bool
    mtu: int
    read_depth: int
    number: int
    first_packet: int


class Hello(NamedTuple):
    token: int
    """It names the pair in a `Goodbye`, and in a `Hello` that arrives twice.

    Its lowest byte is the position of the caller's port among those it uses. The rest is random.
    """
    lending: bool
    """Whether the caller will push rather than fetch."""
    pair: PairAddress


class Welcome(NamedTuple):
    pair: PairAddress


class Goodbye(NamedTuple):
    token: int


class Grant(NamedTuple):
    address: int
    key: int


def encode_setup(message: Hello | Welcome | Goodbye) -> bytes:
    if isinstance(message, Goodbye):
        return _SETUP.pack(MAGIC, VERSION, _GOODBYE, message.token, False)
    fields = (_HELLO, *message[:2]) if isinstance(message, Hello) else (_WELCOME, 0, False)
    pair = _PAIR.pack(message.pair.gid.packed, *message.pair[1:])
    return _SETUP.pack(MAGIC, VERSION, *fields) + pair


def decode_setup(raw: bytes) -> Hello | Welcome | Goodbye:
    """The inverse of `encode_setup`; raises `FormatError` for anything else."""
    if not raw.startswith(MAGIC) or len(raw) < _SETUP.size:
        raise FormatError("not an RDMA set-up message")
    _, version, kind, token, lending = _SETUP.unpack_from(raw)
    if version != VERSION:
        error = NewerFormat if version > VERSION else FormatError
        raise error(f"RDMA set-up of version {version}; this release speaks version {VERSION}")
    if kind == _GOODBYE and len(raw) == _SETUP.size:
        return Goodbye(token)
    if kind not in (_HELLO, _WELCOME) or len(raw) != _SETUP.size + _PAIR.size:
        raise FormatError("an RDMA set-up message of the wrong kind or length")
    gid, *rest = _PAIR.unpack_from(raw, _SETUP.size)
    pair = PairAddress(IPv6Address(gid), *rest)
    if not (1 <= pair.mtu <= 5 and pair.read_depth and max(pair.number, pair.first_packet) < 2**24):
        raise FormatError("a queue pair's details are out of range")
    return Hello(token, lending, pair) if kind == _HELLO else Welcome(pair)


def encode(header: frame.Frame, grants: Sequence[Grant] = ()) -> bytes:
    return frame.encode(header) + b"".join([_GRANT.pack(*grant) for grant in grants])


def decode(raw: bytes) -> tuple[frame.Frame, list[Grant]]:
    """The inverse of `encode`; raises `FormatError` for anything else."""
    prefix = frame.decode_prefix(raw[: frame.PREFIX_BYTES])
    end = frame.PREFIX_BYTES + prefix.header_bytes
    header = frame.decode_header(prefix, raw[frame.PREFIX_BYTES : end])
    metas = header.metas if isinstance(header, frame.Blocks) else ()
    if len(raw) - end != len(metas) * _GRANT.size:
        raise FormatError("a frame does not have one grant for each block")
    grants = list(map(Grant._make, _GRANT.iter_unpack(raw[end:])))
    if any(grant.address + meta.size >= 2**64 for grant, meta in zip(grants, metas, strict=True)):
        raise FormatError("a grant runs past the end of memory")
    return header, grants


def batches(metas: Sequence[BlockMeta]) -> Iterator[slice]:
    """Cut a run of blocks into parts whose `Blocks` frames each fit one message."""
    for part in frame.batches(meta.size for meta in metas):
        start, used = part.start, frame.PREFIX_BYTES
        for index in range(part.start, part.stop):
            needed = _ENTRY_BYTES + len(metas[index].scope.pack())
            if used + needed > MESSAGE_BYTES:
                yield slice(start, index)
                start, used = index, frame.PREFIX_BYTES
            used += needed
        yield slice(start, part.stop)


def window_is_open(frames: int, body_bytes: int) -> bool:
    """Whether another `Blocks` may follow while this much awaits its `Taken`."""
    return frames < _WINDOW_FRAMES and body_bytes < _WINDOW_BYTES
