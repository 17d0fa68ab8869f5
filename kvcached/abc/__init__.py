"""The interfaces that plugins implement, and the values that cross them."""

from kvcached.abc.index import Index, IndexSettings
from kvcached.abc.policy import Blocks, Policy, PolicySettings, Use
from kvcached.abc.storage import (
    Lease,
    LeaseRun,
    Listing,
    RamStorage,
    SsdStorage,
    StorageSettings,
    StoredBlock,
)
from kvcached.abc.transport import (
    BlockHost,
    BlockSink,
    Gate,
    HashedLease,
    NoExchange,
    NotAdmitted,
    PreparedSink,
    TlsFiles,
    Transport,
    TransportSettings,
)
from kvcached.address import Address
from kvcached.block import BlockMeta, Tier, checksum
from kvcached.endpoint import Endpoint
from kvcached.errors import FormatError, PeerError, StartupError
from kvcached.wire.meta import pack_meta, unpack_meta

__all__ = [
    "Address",
    "BlockHost",
    "BlockMeta",
    "BlockSink",
    "Blocks",
    "Endpoint",
    "FormatError",
    "Gate",
    "HashedLease",
    "Index",
    "IndexSettings",
    "Lease",
    "LeaseRun",
    "Listing",
    "NoExchange",
    "NotAdmitted",
    "PeerError",
    "Policy",
    "PolicySettings",
    "PreparedSink",
    "RamStorage",
    "SsdStorage",
    "StartupError",
    "StorageSettings",
    "StoredBlock",
    "Tier",
    "TlsFiles",
    "Transport",
    "TransportSettings",
    "Use",
    "checksum",
    "pack_meta",
    "unpack_meta",
]
