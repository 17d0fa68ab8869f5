"""What nodes ask of each other for an operator's command: `MAGIC`, a version, then MessagePack.

A reader skips the trailing fields that it does not know. So marks by field, which revision 2 added,
lie apart from those by model: a node of revision 1 ignores them, and its reply shows that it did.
"""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from kvcached.address import MAX_SCOPE_BYTES
from kvcached.errors import FormatError
from kvcached.wire.envelope import Envelope
from kvcached.wire.local import Count, Digests
from kvcached.wire.selector import EVERYTHING, Selector

MAGIC = b"KVOP"
VERSION = 1
REVISION = 2

# Later stamps are derived from the latest one seen, and must still fit in 63 bits.
Stamp = Annotated[int, Meta(ge=0, lt=1 << 62)]
MarkList = list[tuple[Annotated[str, Meta(max_length=MAX_SCOPE_BYTES)] | None, Stamp]]
FieldMarkList = list[tuple[Selector, Stamp]]


class Message(msgspec.Struct, array_like=True):
    cluster: str


class ShareMarks(Message, tag=1):
    """Every mark of `clear --cluster` that the sender knows. Answered by `MarksTaken`."""

    marks: MarkList
    revision: int = 1
    field_marks: FieldMarkList = msgspec.field(default_factory=list)
    sender: str = ""
    """Its node id, for the receiver's log."""
    subject: Selector = EVERYTHING
    """The clear that an operator is waiting for, which `failure` is then about too."""


class MarksTaken(Message, tag=2):
    marks: MarkList
    """The receiver's own, so that one exchange brings both up to date."""
    now_ns: Stamp
    """Later than the first put of every block that it holds."""
    is_settled: bool
    """False while it is still removing blocks: ask again."""
    cleared: Count
    """The blocks that it has removed for such marks since it started."""
    failure: str
    revision: int = 1
    field_marks: FieldMarkList = msgspec.field(default_factory=list)


class DropBenchBlocks(Message, tag=3):
    """Answered by `Dropped`. Blocks of any model but the benchmark's are left alone."""

    digests: Digests


class Dropped(Message, tag=4):
    pass


_DECODER = msgspec.msgpack.Decoder(ShareMarks | MarksTaken | DropBenchBlocks | Dropped)
_ENVELOPE = Envelope(MAGIC, VERSION, "command", _DECODER)
pack, unpack = _ENVELOPE.pack, _ENVELOPE.unpack


def split_marks(marks: Mapping[Selector, int]) -> tuple[MarkList, FieldMarkList]:
    return (
        [(selector.model, mark_ns) for selector, mark_ns in marks.items() if not selector.field],
        [(selector, mark_ns) for selector, mark_ns in marks.items() if selector.field],
    )


def marks_of(message: ShareMarks | MarksTaken) -> FieldMarkList:
    """The inverse of `split_marks`. Raises `FormatError`."""
    if not all(selector.field and selector.is_well_formed for selector, _ in message.field_marks):
        raise FormatError("a mark's field or fingerprint is malformed")
    return [(Selector(model), mark_ns) for model, mark_ns in message.marks] + message.field_marks
