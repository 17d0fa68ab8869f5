"""What an emptied daemon and its resting clients still hold."""

import os
import re
from collections import Counter
from pathlib import Path

from kvcached.transports.peer import MAX_DEFAULT_THREADS
from kvcached.wire.ledger import CELL_BYTES, unpack_cell
from tests.support.procfs import descriptors, mapped_files

# Connections to peers and to etcd come and go. Each of QUIC's threads opens an endpoint for
# dialling on first use, which has a socket and two eventfds.
_DIALERS = min(len(os.sched_getaffinity(0)), MAX_DEFAULT_THREADS)
_SPARE = Counter({"socket:": 7 + _DIALERS, "anon_inode:[eventfd]": 2 * _DIALERS})
# A client has its connections, its lock, and a descriptor behind each of its three mappings.
_ENGINE_THREADS, _ENGINE_FILES = 2, 4


class Inventory:
    """Make it while the daemon is empty and has no client but `cache`."""

    def __init__(self, daemon, cache):
        self._daemon, self._cache = daemon, cache
        self._arena = daemon.settings["kv"].get("ram_path")
        self._folders = [daemon.ssd_dir, daemon.uds.parent]
        self._folders += [self._arena.parent] if self._arena else []
        self._files = self._list_files()
        self._descriptors = self._count_descriptors()

    def leaks(self, engine_pids):
        stats = self._cache.stats()
        for name in ("pinned_bytes", "reserved_bytes", "ram_used_bytes", "ssd_used_bytes"):
            if amount := getattr(stats, name):
                yield f"{name} is {amount}"
        if stats.clients > len(engine_pids) + 1:
            yield f"{stats.clients} sessions for {len(engine_pids) + 1} clients"
        if files := self._list_files() - self._files:
            yield f"files {sorted(map(str, files))[:5]}"
        if self._arena and (cells := _cells_in_use(Path(f"{self._arena}.ledger"))):
            yield f"{cells} cells of the ledger"
        spare = _SPARE + Counter({"socket:": _ENGINE_THREADS * len(engine_pids)})
        if extra := self._count_descriptors() - self._descriptors - spare:
            yield f"the daemon's descriptors {dict(extra)}"
        for pid in engine_pids:
            yield from self._engine_leaks(pid)

    def _engine_leaks(self, pid):
        held = [target for target in descriptors(pid) if not target.endswith(".journal")]
        if len(held) > _ENGINE_THREADS + _ENGINE_FILES:
            yield f"a client's descriptors {held}"
        if stale := mapped_files(pid, self._is_shared) - mapped_files(self._daemon.pid):
            yield f"a client maps the memory of a dead daemon: {sorted(stale)}"

    def _is_shared(self, name):
        return name.startswith(("/memfd:kvcached", str(self._arena)))

    def _list_files(self):
        return {Path(folder, name) for top in self._folders for folder, name in _walk(top)}

    def _count_descriptors(self):
        index = str(self._daemon.index_dir)  # RocksDB opens its tables as it needs them.
        return Counter(
            re.sub(r"\[\d+]", "", target)
            for target in descriptors(self._daemon.pid)
            if not target.startswith(index)
        )


def _walk(top):
    return ((folder, name) for folder, _, names in os.walk(top) for name in names)


def _cells_in_use(path):
    raw = path.read_bytes()
    starts = range(CELL_BYTES, len(raw), CELL_BYTES)
    return sum(unpack_cell(raw[start : start + CELL_BYTES]) is not None for start in starts)
