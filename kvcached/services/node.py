"""One node's parts, opened from the config with the plugins that it names."""

import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvcached import plugins
from kvcached.abc import Index, IndexSettings, RamStorage, SsdStorage, StorageSettings
from kvcached.address import Address
from kvcached.block import padded
from kvcached.cluster.gate import AddressGate
from kvcached.config import Config
from kvcached.config.schema import GIB
from kvcached.core.store import Limits, Store
from kvcached.errors import ConfigError, StartupError
from kvcached.services.cache import Cache
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.runtime.process import own_folders
from kvcached.services.runtime.table import SharedTable
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.disk.opening import is_same_folder, open_drives
from kvcached.services.tiers.manager import TierManager
from kvcached.services.tiers.objects.bucket import Bucket
from kvcached.services.tiers.objects.opening import open_bucket
from kvcached.services.tiers.objects.tier import ObjectSettings
from kvcached.services.tiers.peers.service import PeerService, open_transport
from kvcached.services.warm.cells import CellFile
from kvcached.services.warm.ledger import Ledger
from kvcached.tuning import USUAL, Tuning


class Node(NamedTuple):
    """What the daemon starts. Front ends are given only `cache`."""

    cache: Cache
    ram: RamStorage
    table: SharedTable
    tiers: TierManager
    locks: SessionLocks
    ledger: Ledger | None
    """Only a warm arena has one."""


class Surroundings(NamedTuple):
    """What a node is made with, beside its config. The simulation has its own."""

    load_plugin: plugins.Loader
    open_bucket: Callable[[str], Bucket] = open_bucket
    tuning: Tuning = USUAL


async def open_node(
    config: Config,
    gate: AddressGate,
    stack: ExitStack,
    fill: Callable[[RamStorage], Awaitable[None]],
    surroundings: Surroundings,
) -> Node:
    """Whatever this opens is closed with `stack`. Raises `StartupError`."""
    kv, load_plugin = config.kv, surroundings.load_plugin

    def options(name: str) -> Mapping[str, object]:
        return kv.plugins.get(name, {})

    def open_plugin(kind: type, group: str, key: str, settings: object) -> Any:
        name = getattr(kv, key)
        factory = load_plugin(group, name)
        wrong_kind = ConfigError(f"kv.{key} = {name!r} is no {kind.__name__}: choose one that is")
        is_other_class = isinstance(factory, type) and not issubclass(factory, kind)
        if is_other_class:
            raise wrong_kind
        plugin = stack.enter_context(closing(factory(settings)))
        if not isinstance(plugin, kind):
            raise wrong_kind
        return plugin

    def open_storage(folder: Path) -> SsdStorage:
        settings = StorageSettings(kv.ssd_bytes, folder, options(kv.ssd_backend))
        storage: SsdStorage = open_plugin(SsdStorage, plugins.STORAGE, "ssd_backend", settings)
        return storage

    objects = None
    if kv.object_url:
        bucket = surroundings.open_bucket(kv.object_url)
        objects = ObjectSettings(bucket, int(kv.object_gib * GIB), kv.object_ttl_secs)
    drives = open_drives(kv.ssd_dir, open_storage, stack) if kv.ssd_bytes else None
    mark_folders = [drive.path for drive in drives or () if drive.path]
    if kv.index != "memory":
        if not any(map(partial(is_same_folder, kv.index_dir), mark_folders)):
            stack.enter_context(own_folders({"kv.index_dir": kv.index_dir}))
        mark_folders.append(kv.index_dir)
    for folder in () if drives else kv.ssd_dir:
        # Even with the tier off: its old files must not come back if it is turned on again.
        # But if another daemon uses the folder, its blocks and marks are not this one's to touch.
        if os.access(folder, os.W_OK) and not any(map(folder.samefile, mark_folders)):
            with suppress(StartupError):
                stack.enter_context(own_folders({"kv.ssd_dir": folder}))
                mark_folders.append(folder)
    cells = None
    if kv.ram_path:
        cells = CellFile(kv.ram_path, kv.ram_bytes, may_resize=kv.ram_backend == "shm")
        stack.callback(cells.close)
    settings = StorageSettings(kv.ram_bytes, kv.ram_path, options(kv.ram_backend))
    ram: RamStorage = open_plugin(RamStorage, plugins.STORAGE, "ram_backend", settings)
    index = open_plugin(
        Index, plugins.INDEX, "index", IndexSettings(kv.index_dir, options(kv.index))
    )
    await fill(ram)  # Before a transport registers it, which would fault it in on one thread.

    def is_held_elsewhere(address: Address) -> bool:
        return cluster.reads.holds(address) or bool(tiers.objects and tiers.objects.holds(address))

    limits = Limits(kv.ram_bytes, kv.ssd_bytes, kv.ssd_ttl_secs)
    table = stack.enter_context(closing(SharedTable(limits.layout)))
    store = Store(
        limits,
        load_plugin(plugins.POLICY, kv.policy),
        policy_options=options(kv.policy),
        ram=ram.buffer,
        table=table.memory,
        footprint=drives.all[0].storage.footprint if drives else padded,
        peer_holds=is_held_elsewhere,
    )
    store.arena.divide(ram.numa_nodes)
    tiers: TierManager = TierManager(
        store,
        drives,
        index,
        MarksFile(mark_folders, guard=drives.unless_out if drives else None),
        watermark=kv.ram_high_watermark,
        evict_interval_seconds=kv.evict_interval_ms / 1000,
        wall_ns=time.time_ns,
        retain_bytes=kv.retain_bytes,
        transport=open_transport(config, ram.buffer, gate, load_plugin),
        peer_stall_seconds=kv.peer_timeout_ms / 1000,
        saves_on_stop=not kv.ram_path,
        objects=objects,
        tuning=surroundings.tuning,
    )
    cluster: PeerService = PeerService(config, tiers, gate)
    ledger = Ledger(store, cells) if cells else None
    locks = SessionLocks(cells.fd if cells else table.fd)
    return Node(Cache(config, tiers, cluster, ledger), ram, table, tiers, locks, ledger)
