"""The adapter: each of LMCache's objects is one block."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface

from kvcached import Client, InvalidRequest, Tier
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.settings import StorageSettings
from kvcached.connectors._shared.windows import Window, longest_restorable
from kvcached.connectors.lmcache import _pages, _watch
from kvcached.connectors.lmcache._names import Names, Row, Run
from kvcached.connectors.lmcache._requests import Requests
from kvcached.connectors.lmcache._tasks import Tasks

_DEFAULT_CHUNK_SIZE = 256
_LOADABLE = (Tier.RAM, Tier.SSD)


class KvcachedL2Adapter(L2AdapterInterface):  # type: ignore[misc]
    """The daemon evicts by its own rules, so the adapter reports no usage for LMCache to act on."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: object = None) -> None:
        super().__init__()
        self._settings = StorageSettings.parse(params, "adapter_params", ["chunk_size"])
        chunk_size = params.get("chunk_size", _DEFAULT_CHUNK_SIZE)
        if type(chunk_size) is not int or not 0 < chunk_size < 10**9:
            raise InvalidRequest(f"chunk_size must be a positive integer, not {chunk_size!r}")
        self._link = Link(self._settings.uds, self._settings.timeout, engine=self._settings.engine)
        self._names = Names(self._settings, chunk_size)
        rate = self._settings.prefill_tokens_per_sec
        self._requests = Requests(self._link, self._names, chunk_size, rate)
        _pages.self_test(self._settings.pack)
        _watch.start()
        self._stores: Tasks[Any] = Tasks("store")
        self._lookups: Tasks[Any] = Tasks("lookup")
        self._loads: Tasks[Any] = Tasks("load")
        self._link.connect()

    def get_store_event_fd(self) -> int:
        return self._stores.fileno()

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fileno()

    def get_load_event_fd(self) -> int:
        return self._loads.fileno()

    def submit_store_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        # Named now, so that a store that waits through a clear stays in the scope before it.
        runs = self._names.of_store(keys, objects)
        return self._stores.submit(partial(self._store, runs, objects), L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        return self._stores.pop_all()

    def submit_lookup_and_lock_task(
        self, keys: Sequence[Any], group_layout_descs: Mapping[int, Any]
    ) -> int:
        work = partial(self._look_up, keys, group_layout_descs)
        return self._lookups.submit(work, Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: Sequence[Any]) -> None:
        """A lookup pins nothing. If a block goes before its load, LMCache recomputes it."""

    def submit_load_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        return self._loads.submit(partial(self._load, keys, objects), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.pop(task_id)

    def get_memory_tags(self) -> Any:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, object]:
        # LMCache serves on without the daemon, and must not be restarted as unhealthy.
        return {
            "is_healthy": True,
            "type": "kvcached",
            "daemon_available": self._link.up,
            "uncached": dict(self._names.uncached.counts()),
            **transfer.saved_bytes(self._link),
        }

    def close(self) -> None:
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()
        transfer.close(self._link)

    def on_clear(self) -> None:
        self._names.weights_may_have_changed()

    def on_prefetch(self, spec: Any) -> None:
        self._names.learn_windows(spec.key_groups)

    def on_prefetch_submitted(self, spec: Any, handle: Any) -> None:
        self._requests.begin(spec, handle)

    def on_prefetch_result(self, handle: Any, result: Any) -> None:
        self._requests.end(handle, result)

    def _store(self, runs: list[Run], objects: Sequence[Any]) -> Any:
        stored_bytes = 0
        for run in runs:
            memory, pages = _pages.pages_of(
                [objects[n] for n in run.positions], self._settings.pack
            )
            blocks = self._link, memory, run.scope, run.digests, pages
            if transfer.save(*blocks, parent=run.parent, layers=1, fence=None) < len(pages):
                return L2StoreResult(False, 0)
            stored_bytes += len(pages) * memory.block_bytes
        return L2StoreResult(True, stored_bytes)

    def _look_up(self, keys: Sequence[Any], descriptions: Mapping[int, Any]) -> Any:
        found, end = Bitmap(len(keys)), len(keys)
        rows = self._names.of_lookup(keys, descriptions)
        sizes = [self._names.window_of(keys[row.positions[0]]) for row in rows]
        for row, size in zip(rows, sizes, strict=True):
            held: list[int] = self._link.call(partial(self._held, row), [])
            found.batched_set(held)
            if size is None:
                end = min(end, len(held))
        for row, size in zip(rows, sizes, strict=True):
            if size is not None:
                held = self._link.call(partial(_last_window, row, size, end), [])
                found.batched_set(held)
        return found

    def _held(self, row: Row, client: Client) -> list[int]:
        rate = self._settings.prefill_tokens_per_sec
        count = client.match(row.digests, prefill_tokens_per_sec=rate)
        # Chunks after a gap count too: L1 may hold the gap, and a sliding window needs only the
        # last few. Only this node is asked, and not if a rate says that loading does not pay.
        rest = row.digests[count:]
        if rate and rest and client.match(rest[:1]):
            return row.positions[:count]
        later = zip(row.positions[count:], client.locate(rest), strict=True)
        return row.positions[:count] + [position for position, tier in later if tier in _LOADABLE]

    def _load(self, keys: Sequence[Any], objects: Sequence[Any]) -> Any:
        loaded = Bitmap(len(keys))
        for row in self._names.of_objects(keys, objects):
            memory, pages = _pages.pages_of(
                [objects[n] for n in row.positions], self._settings.pack
            )
            count = transfer.load(self._link, memory, row.digests, pages, fence=None)
            positions = row.positions[:count]
            loaded.batched_set(positions)
            self._requests.note_loaded(keys[position] for position in positions)
        return loaded


def _last_window(row: Row, size: int, most: int, client: Client) -> list[int]:
    """The last whole window within `most` chunks. Unlike those after a gap, peers may hold it."""
    window = Window(
        lambda end: max(0, end - size),
        lambda first, end: client.match(row.digests[first:end][::-1]),
    )
    end = longest_restorable(min(most, len(row.digests)), [window])
    return row.positions[window.first(end) : end]
