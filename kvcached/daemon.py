"""The daemon's whole nursery tree. Services start from the top down and stop in reverse."""

import gc
import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import trio

from kvcached import accel, logs, plugins
from kvcached.cluster.gate import AddressGate
from kvcached.config import Config
from kvcached.discovery import config_noted, default_uds
from kvcached.endpoint import Endpoint
from kvcached.services.api.admin import server as admin
from kvcached.services.api.commands.service import Commands
from kvcached.services.api.grpc import host as grpc
from kvcached.services.api.grpc.health import with_health
from kvcached.services.api.grpc.kv import kv_methods
from kvcached.services.api.grpc.router import router_methods
from kvcached.services.api.grpc.rpc import Method
from kvcached.services.api.local.server import LocalServer
from kvcached.services.api.status import Status
from kvcached.services.cache import Cache
from kvcached.services.expiry import Expiry
from kvcached.services.node import Node, Surroundings, open_node
from kvcached.services.recording.recorder import Recorder
from kvcached.services.runtime import private, process
from kvcached.services.runtime.filling import fill
from kvcached.services.runtime.layers import Service, running
from kvcached.services.runtime.reload import Appliers, reload_on_signal
from kvcached.services.runtime.systemd import feed_watchdog, notify_ready
from kvcached.services.tenants import TenantKeeper
from kvcached.services.tiers.manager import TierManager
from kvcached.services.warm.recovery import Recovery
from kvcached.services.warm.wiper import Wiper
from kvcached.stats import SsdState, Stats

logger = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Serve until SIGTERM or SIGINT. Raises `StartupError`."""
    process.raise_descriptor_limit()
    try:
        with private.private_umask():
            trio.run(_until_signalled, config, clock=process.MonotonicClock())
    except ExceptionGroup as group:
        cause: BaseException = group
        while isinstance(cause, ExceptionGroup) and len(cause.exceptions) == 1:
            cause = cause.exceptions[0]
        # Python prints only ten levels of groups, and the nursery tree is deeper.
        raise cause from cause.__cause__


async def _until_signalled(config: Config) -> None:
    stopping, seconds = trio.CancelScope(), process.stop_seconds(config.kv.ram_bytes)
    async with running(process.cancel_on_signal, stopping, seconds):
        with stopping:
            await serve(config)
    logger.info("stopped")


async def serve(config: Config) -> None:
    kv = config.kv
    uds = kv.uds or default_uds()
    async with AsyncExitStack() as stack:
        # First, since a private folder may share its parents. The listener reports a failure.
        with suppress(OSError):
            private.make_socket_folder(uds.parent)
        gate = AddressGate(config.security.allow)
        probes = kv.admin_listen and partial(admin.serve_probes, kv.admin_listen, gate)
        opened, filling = stack.enter_context(ExitStack()), partial(fill, meanwhile=probes)
        node = await open_node(config, gate, opened, filling, Surroundings(plugins.load_plugin))
        services = Services(config, node, uds, stack)
        start, status, tiers, cache = services.start, services.status, node.tiers, node.cache

        page = kv.admin_listen and await start(admin.serve, kv.admin_listen, cache, status, gate)
        await services.start_cache()
        methods = [*kv_methods(cache), *router_methods(cache)]
        methods = [_behind_expiry(tiers.expiry, method) for method in methods]
        listening = await start(grpc.serve, with_health(methods), config, gate)
        await start(reload_on_signal, config, _appliers(tiers, services.tenants, cache, gate))
        await start(feed_watchdog)
        # What exists by now lives as long as the daemon, so the collector need never walk it.
        gc.freeze()
        await services.start_block_socket()

        _log_ready(config, tiers.stats(), uds, listening, page)
        notify_ready()
        status.is_ready = True
        stack.callback(setattr, status, "is_ready", False)
        await trio.sleep_forever()


class Services:
    """The tasks of a node that need no port, signal or supervisor. They end with `stack`."""

    def __init__(self, config: Config, node: Node, uds: Path, stack: AsyncExitStack) -> None:
        kv, tiers, cache = config.kv, node.tiers, node.cache
        self._config, self._node, self._uds, self._stack = config, node, uds, stack
        tiers.expiry.configure(kv.max_age_secs)
        self.tenants = TenantKeeper(tiers.store, tiers.saver, kv.tenants, kv.ram_high_watermark)
        cache.add_reporter(self.tenants.report)
        self.status = Status(cache)
        self._local = LocalServer(
            cache, self.status, node.locks, node.table.fd, node.ram.fd, kv.block_size_tokens
        )
        self.status.tables["peers"] = cache.cluster.rows
        self._commands = Commands(config.cluster.name, cache, self._local.ingest)

    def start(self, service: Service, *args: object) -> Awaitable[Any]:
        return self._stack.enter_async_context(running(service, *args))

    async def start_cache(self) -> None:
        """The tiers, then the evictor, then the node's part in its cluster."""
        kv, node, tiers, start = self._config.kv, self._node, self._node.tiers, self.start
        await start(tiers.run)
        if node.ledger:
            await start(Recovery(tiers.store, tiers.admission, node.ledger, node.locks).run)
            wiper = Wiper(tiers.store.arena, is_reused=node.ledger.cells.is_reused)
            if not tiers.store.marks.is_empty:  # The last daemon may have died before it could.
                wiper.request()
            tiers.after_clear.append(wiper.request)
            tiers.expiry.after_round.append(wiper.request)
            await start(wiper.run)
        for folder in tiers.marks_file.folders:
            if not self._uds.resolve().is_relative_to(folder.resolve()):
                private.tighten_unshared_folder(folder)
        await start(tiers.expiry.run)
        tiers.usage.follow()
        await start(tiers.evictor.run)
        await start(self.tenants.run)
        if kv.trace_path:
            await start(Recorder(tiers.store, kv.trace_path, kv.trace_max_mib << 20).run)
        await start(node.cache.cluster.run)
        await start(self._commands.run)

    async def start_block_socket(self) -> None:
        table, tiers = self._node.table, self._node.tiers
        await self.start(table.run, lambda: tiers.expiry.safe_until, tiers.tuning.heartbeat_seconds)
        await self.start(self._local.serve, self._uds)
        self._stack.enter_context(config_noted(self._uds, self._config.source))


def _behind_expiry(expiry: Expiry, method: Method) -> Method:
    async def handler(*args: object) -> object:
        await expiry.caught_up()
        return await method.handler(*args)

    return attrs.evolve(method, handler=handler)


def _appliers(
    tiers: TierManager, tenants: TenantKeeper, cache: Cache, gate: AddressGate
) -> Appliers:
    def evictor(new: Config) -> None:
        tiers.evictor.configure(new.kv.ram_high_watermark, new.kv.evict_interval_ms / 1000)
        shares(new)

    def shares(new: Config) -> None:
        tenants.configure(new.kv.tenants, new.kv.ram_high_watermark)

    def log(new: Config) -> None:
        logs.set_up(new.kv.log_level, new.kv.log_format, is_daemon=True)

    return {
        "kv.ram_high_watermark": evictor,
        "kv.evict_interval_ms": evictor,
        "kv.ssd_ttl_secs": lambda new: tiers.store.recency.set_ttl(new.kv.ssd_ttl_secs),
        "kv.max_age_secs": lambda new: tiers.expiry.configure(new.kv.max_age_secs),
        "kv.tenants": shares,
        "kv.log_level": log,
        "kv.log_format": log,
        "cluster.peers": lambda new: cache.cluster.set_peers(new.cluster.peers),
        "cluster.lend_ram": lambda new: cache.pool.set_lending(new.cluster.lend_ram),
        "security.allow": lambda new: gate.set_allow(new.security.allow),
    }


def _log_ready(
    config: Config, stats: Stats, uds: Path, listening: Endpoint, page: Endpoint | None
) -> None:
    kv = config.kv
    folders, more = " and ".join(map(str, kv.ssd_dir)), stats.ssd_state == SsdState.LISTING
    ssd = f"{stats.ssd_cap_bytes >> 20} MiB in {folders}, {stats.cold_blocks} blocks"
    ssd += " so far" if more else ""
    summary = {
        "engines": uds,
        "gRPC": listening,
        "status page": f"http://{page}/" if page else "off",
        "RAM": f"{stats.ram_cap_bytes >> 20} MiB" + (f" at {kv.ram_path}" if kv.ram_path else ""),
        "SSD": ssd if kv.ssd_bytes else "off",
        "policy": kv.policy,
        "peers": f"{stats.transport} as {stats.node_id}",
        "mTLS": "on" if config.security.require_mtls else "off",
        "accelerator": "on" if accel.ENABLED else "off",
        "fallbacks": ", ".join(stats.fallbacks) or "none",
    }
    logger.info("ready: %s", "; ".join(f"{name} {value}" for name, value in summary.items()))
