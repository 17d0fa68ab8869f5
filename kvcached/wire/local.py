"""The block socket's protocol: a u32 length (little-endian), then one MessagePack array.

An array is a message's tag and its fields in order. A later release may add messages and append
fields that have defaults. Each request gets one final reply, in order, unless it is one-way.
Block bytes never travel here: messages name places in the shared arena.
"""

import enum
import struct
from typing import Annotated, Any, Literal, Union

import msgspec
from msgspec import Meta

from kvcached.address import MAX_LAYER, MAX_SCOPE_BYTES
from kvcached.errors import FormatError, InvalidRequest
from kvcached.wire.selector import Selector

VERSION = 1
REVISION = 5
"""Grows when requests are added, which leaves the version as it is.

2 added clears by field. 3 added `GetChanges` and `GetTiers`. 4 added reports of lookups,
`GetRequests` and `Explain`. 5 added `Drain`, `HoldRoom` and `PutInRoom`.
"""
REPORTS_REVISION = 4
"""The first whose daemon takes a `LookupReport`."""
DRAIN_REVISION = ROOM_REVISION = 5
MAX_ROOM_BYTES = 1 << 20
MAX_ROOM_SLOTS = 16
SOCKET_SUFFIX = ".shm"
MAX_MESSAGE_BYTES = 1 << 20
MAX_BATCH = 1024
MAX_PREFIX_BLOCKS = 24576
MAX_REPORTED_BLOCKS = 2048
MAX_REPORTED_RUNS = 64
MAX_USES_BLOCKS = 2 * MAX_REPORTED_BLOCKS
MAX_GPU_ENTRIES = 1 << 20
MAX_NAME = 64
MAX_SAMPLE_TOKENS = 65536
MAX_CHAIN_BLOCKS = 16384
MAX_PROBE_TOKENS = 8192
MAX_PROBE_KEY = 1024
MAX_REQUEST_ID = 128
MAX_RECORDS = 1000
REASONS = ("not_cacheable", "daemon_away", "too_slow", "load_failed")
"""The causes of a miss that only an engine can know."""
BENCH_MODEL = "kvcached-bench"
"""The model of `kvcached bench`'s own blocks. Reading them counts as no hit."""
HELD = -1
"""In place of an offset or a slot, for a block that is stored already."""

CHANGE = struct.Struct("32sB")
"""A digest, and the tiers among `wire.table.STORED` that hold its layer 0 from then on."""

_LENGTH = struct.Struct("<I")

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Layer = Annotated[int, Meta(ge=0, le=MAX_LAYER)]
Tokens = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Digests = Annotated[list[Digest], Meta(max_length=MAX_BATCH)]
Prefix = Annotated[list[Digest], Meta(max_length=MAX_PREFIX_BLOCKS)]


class Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Hello(Message, tag=1):
    """Opens a session (0) or joins one. Answered by `Welcome`."""

    version: int
    session: Count
    name: Annotated[str, Meta(max_length=MAX_NAME)] = ""
    """The client's program, for operators."""
    engine: Annotated[str, Meta(max_length=MAX_NAME)] = ""
    """The engine that it is part of. If named, its hits count only through `RequestReport`."""


class Ping(Message, tag=2):
    pass


class Reserve(Message, tag=3):
    """Answered by `Reserved`."""

    scope: Annotated[bytes, Meta(max_length=MAX_SCOPE_BYTES)]
    digests: Digests
    sizes: Annotated[list[Count], Meta(max_length=MAX_BATCH)]
    layer: Layer
    layers: Layer
    parent: Digest | None
    follows: Count = 0
    """The open ticket of the same put's previous piece, which ends in `parent`."""
    any_size: bool = False
    """A block that is held counts as held whatever its size, since the caller can read either."""
    node: Count | None = None
    """The NUMA node that the bytes come from, whose free room is taken first."""


class Commit(Message, tag=4):
    """Has a checksum for each offset reserved. Ends the ticket; `Done` counts the blocks held."""

    ticket: int
    checksums: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=MAX_BATCH)]


class Release(Message, tag=5):
    """One-way. Ends a ticket's pins, or gives up its reservation."""

    ticket: int


class Pin(Message, tag=6):
    """Answered by `Pinned` within `seconds`."""

    digests: Digests
    layer: Layer
    whole: bool
    """The block that starts at `layer`, instead of that one layer."""
    past_misses: bool
    lasting: bool
    """For a view, which counts against the client's cap."""
    seconds: Seconds


class Match(Message, tag=7):
    """Answered by `Numbers`: the leading blocks that could be read, 0 for one on a peer."""

    digests: Digests
    layer: Layer


class Locate(Message, tag=8):
    """Answered by `Numbers`: each address's nearest local tier, or 0."""

    digests: Digests
    layer: Layer
    with_peers: bool = False
    """Answer `Tier.REMOTE` for an address that only a peer holds."""


class Prefetch(Message, tag=9):
    """One-way."""

    digests: Digests
    layer: Layer


Run = tuple[
    Annotated[int, Meta(ge=0, le=1)],
    Annotated[list[Count], Meta(max_length=MAX_REPORTED_BLOCKS)],
    Annotated[int, Meta(ge=0, le=2**32 - 1)],
    Layer,
    Seconds,
]
"""A match (0) or a get (1), the blocks it found, how many it did not, its layer and its time."""
MATCH, GET = 0, 1


class Uses(Message, tag=10):
    """One-way."""

    runs: Annotated[list[Run], Meta(max_length=MAX_REPORTED_RUNS)]

    def __post_init__(self) -> None:
        if sum([len(run[1]) for run in self.runs]) > MAX_USES_BLOCKS:
            raise ValueError(f"a report of over {MAX_USES_BLOCKS} blocks: split it")


class GpuReport(Message, tag=11):
    digests: Digests
    layer: Layer
    size: Layer
    held: bool


class LongRequest(Message):
    """Answered by `Working` every `seconds / 3`, and then by `Done`."""

    seconds: Seconds


class Flush(LongRequest, tag=12):
    pass


class Clear(LongRequest, tag=13):
    model: Annotated[str, Meta(max_length=MAX_SCOPE_BYTES)] | None


class GetStats(Message, tag=14):
    """Answered by `StatsReply`."""


class Retain(LongRequest, tag=15):
    """`Done` counts the leading blocks that are now retained."""

    digests: Prefix
    layer: Layer
    keep_seconds: Seconds


class EndRetention(LongRequest, tag=16):
    """`Done` counts the blocks that are no longer retained."""

    digests: Prefix
    layer: Layer


class Weigh(Message, tag=17):
    """Answered by `Savings`."""

    digests: Digests
    layer: Layer
    tokens_a_second: Annotated[float, Meta(gt=0)]


class GetChanges(Message, tag=20):
    """Answered by `Changes`: which blocks have entered or left RAM or the SSD since `cursor`."""

    cursor: Count


class GetTiers(Message, tag=21):
    """Answered by `Numbers`: the tiers among `wire.table.STORED` that hold each one's layer 0."""

    digests: Digests


class HoldRoom(Message, tag=22):
    """Answered by `Room`: free slots for blocks of exactly `size` bytes that are yet to come."""

    size: Annotated[int, Meta(ge=1, le=MAX_ROOM_BYTES)]
    node: Count | None


class PutInRoom(Message, tag=23):
    """A whole put of one block, which lies in the slot of `ticket`. Otherwise like `Commit`."""

    ticket: int
    block: Reserve
    checksum: Annotated[int, Meta(ge=0)]
    began_at: float
    """On the daemon's clock. A clear since then covers the put."""


class GetStatus(Message, tag=32):
    """Answered by `StatsReply`, with all that the status page shows."""


class Describe(Message, tag=33):
    """Answered by `StatsReply`: every place of one digest. Like the next two, it is no use."""

    digest: Digest


class Survey(Message, tag=34):
    """Answered by `StatsReply`: where each block would come from, and each node's prefix."""

    digests: Digests
    layer: Layer


class FindScopes(Message, tag=35):
    """Answered by `StatsReply`: the scopes held that are most like `fields`.

    Those that hold the first block of `tokens` come first.
    """

    fields: Annotated[dict[str, str], Meta(max_length=MAX_SCOPE_BYTES // 8)]
    tokens: Annotated[list[Layer], Meta(max_length=MAX_SAMPLE_TOKENS)]
    layer: Layer


class ClearCluster(LongRequest, tag=36):
    """Ends in `StatsReply`: what each node did."""

    model: Annotated[str, Meta(max_length=MAX_SCOPE_BYTES)] | None


class MoveBenchBlocks(LongRequest, tag=37):
    """Leaves blocks of `BENCH_MODEL` only on the SSD, only on `peer`, or on neither node."""

    digests: Digests
    to: Literal["ssd", "peer", "nowhere"]
    peer: str | None


class FlushModel(LongRequest, tag=38):
    """`Done` counts the model's blocks in RAM."""

    model: Annotated[str, Meta(max_length=MAX_SCOPE_BYTES)]


class GetPeers(Message, tag=39):
    """Answered by `StatsReply`, with more peers than the status has room for."""


class Land(Message, tag=40):
    """In place of `Hello`, for a call that fills a dma-buf. `Numbers` says which blocks landed."""

    digests: Digests
    layer: Layer
    offsets: Annotated[list[Count], Meta(max_length=MAX_BATCH)]
    size: Layer
    seconds: Seconds


class ClearByField(LongRequest, tag=41):
    """`Clear` for a `Selector`. It has a tag of its own, so no daemon can take it for wider."""

    model: Annotated[str, Meta(max_length=MAX_SCOPE_BYTES)] | None
    field: str
    fingerprint: str


class ClearClusterByField(LongRequest, tag=42):
    """`ClearCluster` for a `Selector`."""

    model: Annotated[str, Meta(max_length=MAX_SCOPE_BYTES)] | None
    field: str
    fingerprint: str


class Drain(Message, tag=43):
    """Answered within a second by `StatsReply`: the progress. A drain ends if nobody asks."""

    number: Count
    """0 starts one. The reply has its number, by which to ask again."""
    seconds: Seconds
    for_restart: bool
    """Only what a restart of the daemon would lose."""


class LookupReport(Message):
    """One-way: what became of the lookup of one prompt."""

    looked_up_at: float
    """On the daemon's clock."""
    digests: Annotated[bytes, Meta(max_length=32 * MAX_CHAIN_BLOCKS)]
    """The start of its first chain, joined."""
    stops: Digests
    """The blocks that would have made the match longer, with the first chain's first."""


class MatchReport(LookupReport, tag=50):
    """A match by a client that names no engine."""

    blocks: Tokens
    matched_blocks: Tokens
    is_too_slow: bool


class RequestReport(LookupReport, tag=51):
    """See `Client.report_request`."""

    id: Annotated[str, Meta(max_length=MAX_REQUEST_ID)]
    scope: Annotated[bytes, Meta(max_length=MAX_SCOPE_BYTES)]
    other_roots: Digests
    """Those of its other chains' scopes."""
    tokens: Tokens
    engine_tokens: Tokens
    matched_tokens: Tokens
    loaded_tokens: Tokens
    tokens_per_second: Annotated[float, Meta(ge=0, le=1e15)]
    """0 if unknown."""
    token_ids: Annotated[bytes, Meta(max_length=4 * MAX_PROBE_TOKENS)]
    """The prompt's start as u32s (little-endian), to look for it in other scopes."""
    key: Annotated[bytes, Meta(max_length=MAX_PROBE_KEY)]
    """For the same purpose, the engine's own key of the first of `stops`."""
    reason: Annotated[str, Meta(max_length=MAX_NAME)]
    detail: Annotated[str, Meta(max_length=MAX_REQUEST_ID)]


class GetRequests(Message, tag=52):
    """Answered by `StatsReply`: the latest records that fit every filter given, newest first."""

    limit: Annotated[int, Meta(ge=1, le=MAX_RECORDS)] = MAX_RECORDS
    id: str = ""
    """A part of the id, since engines add to the one that a caller gave."""
    cause: str = ""
    model: str = ""
    tenant: str = ""
    engine: str = ""


class Explain(Message, tag=53):
    """Answered by `StatsReply`: whether this node lost a block, why and when."""

    digest: Digest


class Welcome(Message, tag=64):
    """For a new session it comes with three descriptors: the table, the arena and a lock.

    The session's pins and reservations last until every copy of the lock is closed.
    """

    session: int
    now: float
    block_size_tokens: int
    arena_bytes: int
    direct: bool
    """Whether the arena is the RAM tier itself, so that a block can be read without a pin."""
    revision: int = 1
    numa_nodes: int = 1
    """How many the arena is spread over."""


class Done(Message, tag=65):
    count: int = 0


class Working(Message, tag=66):
    pass


class Fault(enum.IntEnum):
    INVALID = 1
    UNAVAILABLE = 2
    UNSAVED = 3
    OTHER = 4
    RETENTION_FULL = 5


class Failed(Message, tag=67):
    fault: Fault
    text: str
    count: int = 0


class Reserved(Message, tag=68):
    """An offset or `HELD` for each leading block that has room."""

    ticket: int
    offsets: list[int]


class Pinned(Message, tag=69):
    """A block number, offset and size for a leading part of the digests; size 0 is a miss."""

    ticket: int
    places: list[tuple[int, int, int]]
    is_late: bool
    """The deadline passed, so asking for the rest would only wait again."""


class Numbers(Message, tag=70):
    values: list[int]


class StatsReply(Message, tag=71):
    stats: dict[str, Any]


class Savings(Message, tag=72):
    """For each leading block that could be read, what loading it saves over recomputing it."""

    seconds: list[float]


class Changes(Message, tag=76):
    """`CHANGE` records, oldest first, and the cursor that comes after them."""

    cursor: int
    records: bytes
    has_more: bool
    has_gap: bool
    """The daemon does not know the cursor that was given, so changes may have been missed."""


class Room(Message, tag=77):
    """A ticket and an offset for each slot. There may be none."""

    slots: list[tuple[int, int]]


def clear_request(
    selector: Selector, seconds: float, welcome: Welcome, *, cluster: bool = False
) -> LongRequest:
    """Raises `InvalidRequest` if the daemon that sent `welcome` would not understand it."""
    if not selector.field:
        return (ClearCluster if cluster else Clear)(seconds, selector.model)
    if welcome.revision < 2:
        raise InvalidRequest(
            f"nothing was cleared: this daemon is too old to clear by {selector.field}; upgrade it"
        )
    return (ClearClusterByField if cluster else ClearByField)(seconds, *selector)


def selector_of(request: Clear | ClearCluster | ClearByField | ClearClusterByField) -> Selector:
    """The inverse of `clear_request`. Raises `InvalidRequest`."""
    if isinstance(request, Clear | ClearCluster):
        return Selector(request.model)
    selector = Selector(request.model, request.field, request.fingerprint)
    if not (selector.field and selector.is_well_formed):
        raise InvalidRequest("nothing was cleared: a clear by field needs a name and a fingerprint")
    return selector


def _decoder(tags: range) -> "msgspec.msgpack.Decoder[Message]":
    every = Message.__subclasses__() + LongRequest.__subclasses__() + LookupReport.__subclasses__()
    kinds = tuple(kind for kind in every if kind.__struct_config__.tag in tags)
    return msgspec.msgpack.Decoder(Union[kinds])  # noqa: UP007


REQUESTS = _decoder(range(1, 64))
REPLIES = _decoder(range(64, 128))


def pack(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Parser:
    """Turns a stream of bytes into messages, or raises `FormatError`."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[Message]") -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    @property
    def unread_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Message | None:
        buffer = self._buffer
        if len(buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(buffer)
        if length > MAX_MESSAGE_BYTES:
            raise FormatError(f"a message of {length} bytes exceeds {MAX_MESSAGE_BYTES}")
        end = _LENGTH.size + length
        if len(buffer) < end:
            return None
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FormatError(f"malformed message: {error}") from None
