"""What nodes ask of each other to pool RAM and to drain: `MAGIC`, a version, then MessagePack.

No message carries a block's bytes: the node that accepts an offer fetches them from its sender.
Ages are in seconds, so clocks need not agree. A reader skips trailing fields that it does not know.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvcached.block import MAX_BLOCK_BYTES
from kvcached.wire.envelope import Envelope
from kvcached.wire.local import Count, Digest, Layer, Prefix, Seconds

MAGIC = b"KVPL"
VERSION = 1
MAX_OFFERED_BLOCKS = 1024
MAX_AGE_SECONDS = 1e9
LEAVING = "it is draining or stopping"
"""The `problem` of a node whose copies are soon to go."""

Name = Annotated[str, Meta(max_length=512)]


class Offered(msgspec.Struct, array_like=True, gc=False):
    digest: Digest
    layer: Layer
    size: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    age: Seconds
    """Since its last use."""


class Request(msgspec.Struct, array_like=True):
    """Answered by `Reply`. One that is sent again is not carried out again."""

    cluster: Name
    sender: Name
    number: Count


class Offer(Request, tag=1):
    """With no blocks, it only asks for room."""

    blocks: Annotated[list[Offered], Meta(max_length=MAX_OFFERED_BLOCKS)]
    """Each comes after those of them that it needs."""
    is_for_good: bool
    """The sender is leaving, so they are to be the receiver's own and not guests."""
    sent_at: Annotated[float, Meta(ge=-1e12, le=1e12)]
    """On any clock of the sender's that does not jump."""
    taken_back: Annotated[list[tuple[Digest, Layer]], Meta(max_length=MAX_OFFERED_BLOCKS)] = []
    """Guests that the sender has used again from its own RAM, so that they may go first."""


class Retain(Request, tag=2):
    """`Client.retain`, for a prefix that was handed over."""

    digests: Prefix
    layer: Layer
    seconds: Seconds


class Room(msgspec.Struct, array_like=True, frozen=True):
    """What a further offer of the same kind would find."""

    free_bytes: Count = 0
    coldest_age: Seconds | None = None
    """A block that is younger than this would displace another, if none is free."""
    retain_bytes: Count = 0


class Reply(msgspec.Struct, array_like=True, tag=3):
    is_pending: bool = False
    """It is still at work: send the request again."""
    held: Annotated[list[bool], Meta(max_length=MAX_OFFERED_BLOCKS)] = []
    """For each block offered, whether the receiver holds it now."""
    room: Room = Room()
    problem: Name = ""
    """Why it takes nothing, or did not retain the whole prefix."""


_DECODER = msgspec.msgpack.Decoder(Offer | Retain | Reply)
_ENVELOPE = Envelope(MAGIC, VERSION, "pool message", _DECODER)
pack, unpack = _ENVELOPE.pack, _ENVELOPE.unpack


def age(last_use: float, now: float) -> float:
    """Clients write the times of use, so one may be anything."""
    return min(now - last_use, MAX_AGE_SECONDS) if last_use < now else 0.0
