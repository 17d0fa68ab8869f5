"""What the adapter needs of LMCache."""

from kvcached.connectors._shared.engine import Engine

LMCACHE = Engine("LMCache", "lmcache", "0.5.7")

_NEEDED = (
    ("lmcache.v1.distributed.l2_adapters.base", "L2AdapterInterface.get_memory_tags"),
    ("lmcache.v1.distributed.api", "MemoryTags"),
    ("lmcache.v1.distributed.api", "ObjectKey.cache_salt"),
    ("lmcache.v1.distributed.api", "ObjectKey.object_group_id"),
    ("lmcache.v1.distributed.api", "ObjectKeyIdentity"),
    ("lmcache.v1.distributed.storage_manager", "StorageManager.clear"),
    ("lmcache.v1.distributed.storage_manager", "StorageManager.l2_adapters"),
    ("lmcache.v1.distributed.storage_manager", "StorageManager.query_prefetch_status"),
    ("lmcache.v1.distributed.storage_manager", "StorageManager.submit_prefetch_task"),
    ("lmcache.v1.multiprocess.modules.blend", "BlendModule"),
    ("lmcache.v1.multiprocess.session", "Session.begin_lookup"),
    ("lmcache.v1.multiprocess.session", "Session.get_hashes"),
    ("lmcache.v1.multiprocess.token_hasher", "TokenHasher.hash_to_bytes"),
    ("lmcache.v1.distributed.internal_api", "L2StoreResult"),
    ("lmcache.v1.platform", "create_event_notifier"),
    ("lmcache.lmcache_native", "Bitmap"),
)


def check_interface() -> None:
    LMCACHE.require(_NEEDED)
