"""The daemon's counters."""

import enum

import attrs


class SsdState(enum.StrEnum):
    OFF = "off"
    OK = "ok"
    FULL = "full"
    """Its file system has no room. It is read as usual, and writes are still tried."""
    OUT_OF_SERVICE = "out_of_service"
    RETURNING = "returning"
    """It has recovered, and takes writes again once its blocks are back."""
    LISTING = "listing"
    """Start-up is still listing its blocks. It is read as they are found, and takes no writes."""
    DEGRADED = "degraded"
    """Some of its drives are out of service, and the others go on."""


class Loss(enum.StrEnum):
    """Why a node gave up the last copy of a block."""

    RAM_FULL = "ram_full"
    """There is no SSD tier."""
    SSD_TOO_SLOW = "ssd_too_slow"
    """Its room in RAM was needed before the SSD had written it."""
    SSD_FULL = "ssd_full"
    SSD_FAILED = "ssd_failed"
    """The SSD could not write it or read it back, or was out of service."""
    BROKEN_CHAIN = "broken_chain"
    """It was of no use without an ancestor."""
    GUEST = "guest"
    """It only borrowed its RAM: a peer had lodged it here, or had taken it from here."""
    TENANT_LIMIT = "tenant_limit"
    """Its tenant was at its `limit`."""
    EXPIRED = "expired"
    CLEARED = "cleared"


class Cause(enum.StrEnum):
    """Why a request's match went no further."""

    NEVER_SEEN = "never_seen"
    EVICTED = "evicted"
    EXPIRED = "expired"
    CLEARED = "cleared"
    DAMAGED = "damaged"
    OTHER_SCOPE = "other_scope"
    INCOMPLETE = "incomplete"
    """The next block is held for only some of the request's ranks or KV groups."""
    TOO_SLOW = "too_slow"
    LOAD_FAILED = "load_failed"
    NOT_CACHEABLE = "not_cacheable"
    DAEMON_AWAY = "daemon_away"


@attrs.define(kw_only=True)
class Counters:
    """Totals since the daemon started, in blocks unless the name says bytes."""

    hits: int = 0
    misses: int = 0
    match_hits: int = 0
    match_misses: int = 0
    """Blocks inside and after the leading runs that `match` found."""
    puts: int = 0
    """New blocks that clients stored."""
    spills: int = 0
    """Blocks written to the SSD, by the evictor or by `flush`."""
    promotions: int = 0
    """Blocks read from the SSD back into RAM."""
    ram_evictions: int = 0
    """Blocks that gave up their RAM, whether or not the SSD has them."""
    dropped: int = 0
    """Those of them that the SSD did not have."""
    ssd_evictions: int = 0
    """Blocks removed from the SSD to hold its cap."""
    expired: int = 0
    """Blocks removed for `ssd_ttl_secs` or `max_age_secs`."""
    cleared: int = 0
    write_failures: int = 0
    read_failures: int = 0
    """Blocks whose copy on the SSD was missing, unreadable or damaged."""
    checksum_failures: int = 0
    """Blocks from the SSD or a peer whose bytes did not match their checksum."""
    bytes_put: int = 0
    bytes_written: int = 0
    """Of `puts` and of `spills`, in whole pages. The second over the first is the SSD's wear."""
    lost_bytes: dict[str, int] = attrs.field(factory=lambda: {cause.value: 0 for cause in Loss})
    """Of the blocks that lost their last copy, by `Loss`."""
    bytes_pushed: int = 0
    bytes_pulled: int = 0


@attrs.define(kw_only=True)
class Stats(Counters):
    """What the daemon holds now, with its counters."""

    ram_used_bytes: int = 0
    """In whole pages, with room that is reserved for puts in flight."""
    ram_cap_bytes: int = 0
    ssd_used_bytes: int = 0
    ssd_cap_bytes: int = 0
    held_bytes: int = 0
    """Of the blocks in RAM or on the SSD, each counted once, in whole pages."""
    usable_bytes: int = 0
    """The part of them whose ancestors are all held too, here or by a peer."""
    hot_blocks: int = 0
    warm_blocks: int = 0
    cold_blocks: int = 0
    """A block that is both in RAM and on the SSD counts as warm and as cold."""
    evictions: int = 0
    """The sum of `ram_evictions`, `ssd_evictions` and `expired`."""
    ram_hits: int = 0
    ssd_hits: int = 0
    remote_hits: int = 0
    """Blocks that clients read, by the tier they came from. `hits` also counts gRPC lookups."""
    read_misses: int = 0
    requests: int = 0
    """Those that were looked up."""
    miss_causes: dict[str, int] = attrs.field(factory=dict)
    """Those of them that matched less than they could have, by `Cause`."""
    engine_tokens: int = 0
    hit_tokens: int = 0
    miss_tokens: int = 0
    """Tokens of prompts that the engine held itself, loaded or computed. Ranks count as one."""
    tokens_saved: int = 0
    """Tokens that engines loaded. For a client that names no engine, those that it read."""
    prefill_seconds_saved: float = 0.0
    """What computing them would have taken, at the rates that the engines measured."""
    pinned_bytes: int = 0
    """Blocks that clients have pinned."""
    reserved_bytes: int = 0
    """Room that clients have reserved and not yet committed."""
    retained_bytes: int = 0
    """The part of `ssd_used_bytes` that `retain` protects."""
    retain_cap_bytes: int = 0
    ssd_read_bytes_per_sec: int = 0
    """How fast the SSD has lately delivered; 0 before its first read."""
    ssd_state: str = SsdState.OFF.value
    ssd_trouble: str = ""
    """Why the SSD is full or out of service."""
    ssd_drives: dict[str, str] = attrs.field(factory=dict)
    """The state of each folder of `ssd_dir`."""
    ssd_outages: int = 0
    """How often a drive was taken out of service."""
    ssd_blocks_set_aside: int = 0
    """Blocks that wait for it to return. `cold_blocks` and `ssd_used_bytes` leave them out."""
    index_trouble: str = ""
    """Why the index is waiting to be rebuilt, if it is."""
    index_rebuilds: int = 0
    clients: int = 0
    engines: int = 0
    """The named engines among them, and other programs that have put, matched or read."""
    fallbacks: list[str] = attrs.field(factory=list)
    """The slower paths in force."""
    tenants: dict[str, dict[str, int]] = attrs.field(factory=dict)
    """For each of `kv.tenants`, what it holds and may hold in each tier."""

    object_state: str = "off"
    object_trouble: str = ""
    object_used_bytes: int = 0
    """What all nodes together keep in the object tier, as this one last saw it."""
    object_cap_bytes: int = 0
    object_blocks: int = 0
    object_bytes_read: int = 0
    object_bytes_written: int = 0
    object_requests: int = 0
    object_errors: int = 0

    guest_bytes: int = 0
    """The part of `ram_used_bytes` that is only borrowed, and so as good as free."""
    bytes_lodged: int = 0
    """Of the blocks that peers have taken from this node, for their free RAM or in a drain."""
    bytes_hosted: int = 0
    """Of those that this node has taken from peers."""

    node_id: str = ""
    transport: str = ""
    """The engine that carries blocks between peers."""
    transport_counters: dict[str, int] = attrs.field(factory=dict)
    peers: int = 0
    """Those that answer."""
    silent_peers: int = 0
    peer_hits: int = 0
    peer_misses: int = 0
    peer_errors: int = 0
    directory_entries: int = 0
    directory_bytes: int = 0
    directory_forgotten: int = 0
    directory_unlisted: int = 0
    """Blocks that peers were not told of, because this node had too many kinds of block."""
    strangers_refused: int = 0
    """Calls that were refused because nobody had named their address."""
    refused_addresses: list[str] = attrs.field(factory=list)
    """The latest of those addresses that are still not admitted."""
