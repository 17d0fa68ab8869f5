"""One module a system, and one class a configuration.

The runner imports each module to start its servers, so a peer's library is imported only where
a client connects.
"""

from typing import NamedTuple

US, FULL, PURE_PYTHON = "kvcached", "kvcached, full", "kvcached, no Rust"
PLAIN_COPY = "Plain copy"
PEERS = ("Mooncake", "LMCache", "Valkey")
SYSTEMS = (US, FULL, PURE_PYTHON, *PEERS, PLAIN_COPY)


class Entry(NamedTuple):
    system: str
    configuration: str
    implementation: str

    @property
    def name(self) -> str:
        return f"{self.system}, {self.configuration}" if self.configuration else self.system

    @property
    def mark(self) -> str:
        """Stands for a peer's configuration in a table's cell."""
        marked = [entry for entry in ENTRIES if entry.configuration]
        return chr(ord("a") + marked.index(self)) if self.configuration else ""

    @property
    def is_peer(self) -> bool:
        return self.system in PEERS


ENTRIES = (
    Entry(US, "", f"{__name__}.kvcached:Kvcached"),
    Entry(FULL, "", f"{__name__}.kvcached:Full"),
    Entry(PURE_PYTHON, "", f"{__name__}.kvcached:PurePython"),
    Entry("Mooncake", "shared memory", f"{__name__}.mooncake:SharedMemory"),
    Entry("Mooncake", "hot cache", f"{__name__}.mooncake:HotCache"),
    Entry("Mooncake", "embedded", f"{__name__}.mooncake:Embedded"),
    Entry("LMCache", "", f"{__name__}.lmcache:LMCache"),
    Entry("Valkey", "hiredis", f"{__name__}.valkey:Hiredis"),
    Entry("Valkey", "bare socket", f"{__name__}.valkey:BareSocket"),
    Entry(PLAIN_COPY, "", f"{__name__}.plain_copy:PlainCopy"),
)
MOONCAKE_OVER_TCP = Entry("Mooncake", "over TCP", f"{__name__}.mooncake:OverTcp")
