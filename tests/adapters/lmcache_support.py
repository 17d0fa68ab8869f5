"""LMCache's real storage manager, with the adapter as its L2."""

import json

import torch
from lmcache.v1.distributed.api import (
    GroupedObjectKeys,
    MemoryLayoutDesc,
    ObjectKey,
    PrefetchTaskSpec,
)
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of

from tests.support import wait_until

LAYOUT = MemoryLayoutDesc([torch.Size([2, 2, 256, 16])], [torch.bfloat16])


def plugin(daemon, **params):
    return json.dumps(
        {
            "type": "plugin",
            "module_path": "kvcached.connectors.lmcache",
            "class_name": "KvcachedL2Adapter",
            "adapter_params": {"uds": str(daemon.uds), **params},
        }
    )


def chunks(name, count=4, **given):
    given = {"model_name": "org/model", "kv_rank": 0, **given}
    return [ObjectKey(chunk_hash=f"{name}-{n}".encode(), **given) for n in range(count)]


class Server:
    """What `lmcache server` keeps its chunks in: an L1 in memory, and kvcached as its L2."""

    def __init__(self, daemon, params):
        options = "--l1-size-gb 0.02 --no-l1-use-lazy --eviction-policy LRU --l2-adapter"
        config = parse_args([*options.split(), plugin(daemon, **params)])
        # Named shared memory would be the same for all servers in this process.
        for l1 in (config.l1_manager_config, *config.l1_manager_configs):
            l1.memory_config.shm_name = ""
        self.manager = StorageManager(config)
        ((_, self.adapter),) = self.manager.l2_adapters()

    def write(self, keys, layout=LAYOUT, packable=()):
        objects = self.manager.reserve_write(keys, layout)
        for key in keys:
            seed = hash((key.chunk_hash, key.kv_rank)) % 2**32
            raw = torch.frombuffer(objects[key].byte_array, dtype=torch.uint8)
            raw.random_(generator=torch.Generator().manual_seed(seed))
            if key in packable:
                raw.view(torch.bfloat16).copy_(raw[::2] + 1.0)
        written = [bytes(objects[key].byte_array) for key in keys]
        self.manager.finish_write(keys, l1_owners_of(objects))
        return written

    def save(self, keys, layout=LAYOUT):
        """Write, and wait until the daemon has it."""
        written = self.write(keys, layout)
        wait_until(lambda: self.look_up(keys, layout) == list(range(len(keys))), "the store")
        return written

    def is_idle(self):
        status = self.manager.report_status()["store_controller"]
        return not (status["pending_keys_count"] or status["in_flight_task_count"])

    def look_up(self, keys, layout=LAYOUT):
        # Past the task queue, whose descriptor belongs to LMCache's controller.
        return self.adapter._look_up(keys, {keys[0].object_group_id: layout}).get_indices_list()

    def read(self, *rows, layout=LAYOUT, windows=(), request_id=""):
        """The bytes of the prefix that LMCache would give an engine, row after row."""
        groups = [
            GroupedObjectKeys(row, row[0].object_group_id, layout, window)
            for row, window in zip(rows, windows or [-1] * len(rows), strict=True)
        ]
        handle = self.manager.submit_prefetch_task(PrefetchTaskSpec(groups), request_id)
        result = wait_until(lambda: self.manager.query_prefetch_status(handle), "the prefetch")
        hits = [
            row[at]
            for row, cells in zip(rows, result.hit_cells, strict=True)
            for at in cells.get_indices_list()
        ]
        if not hits:
            return []
        with self.manager.read_prefetched_results(hits) as objects:
            found = [bytes(each.byte_array) for each in objects]
        self.manager.finish_read_prefetched(hits)
        return found
