"""What `daemon.serve` is given in place of its outward parts, and the sizes that a seed shrinks."""

import functools
import gc
from functools import partial

import trio

from kvcached import credentials, daemon, plugins
from kvcached.backends import ram
from kvcached.backends.ssd import BlockFiles
from kvcached.backends.ssd.threads import ThreadEngine
from kvcached.cluster import followers, publisher, records
from kvcached.core.store import Limits
from kvcached.services import node, read_ahead, sweep
from kvcached.services.api import callers, status
from kvcached.services.runtime import table
from kvcached.services.tiers import manager, shortcut
from kvcached.services.tiers.disk.batches import Batches
from kvcached.services.tiers.objects import backlog, survey
from kvcached.services.tiers.peers import service
from kvcached.transports import own_keys
from kvcached.transports.peer import PeerTransport
from kvcached.wire import directory, frame
from tests.simulation.network import SimulatedEngine
from tests.simulation.system import wall_ns
from tests.simulation.world import PROCESS

PLUGIN_NAME = "simulated"

_DIRECTORY_BUCKETS = 16
_NO_CREDENTIALS = credentials.Credentials(b"", b"", None)
_load_plugin = functools.cache(plugins.load_plugin)
_version = functools.cache(status.version)

# With a few small blocks, only small batches end in the middle of anything.
_SMALL_BATCHES = {"scan": 4, "trim": 2, "delete": 2, "read": 2, "listed": 4}
_SMALL_BATCHES["listed_before_serving"] = 0
_KNOBS = [
    (sweep, "_ENTRIES_PER_STEP", 3),
    (read_ahead, "PIECE_BYTES", 8192),
    (read_ahead, "_MAX_WINDOW_BLOCKS", 3),
    (shortcut, "_MIN_SPEED_UP", 1e-6),
    (frame, "MAX_FRAME_BLOCKS", 2),
    (publisher, "_CHANGES_PER_UPDATE", 3),
    (service, "Publisher", partial(publisher.Publisher, log_changes=4)),
]
# A seed's work lasts a few seconds, in which blocks must reach the object store and other nodes.
_HASTE = [(backlog, "_SETTLE_SECONDS", 0.05), (survey, "_PERIOD_SECONDS", 0.5)]


def replacements(world):
    batches = Batches(**{name: size for name, size in _SMALL_BATCHES.items() if world.chance(0.4)})
    knobs = [knob for knob in _KNOBS if world.chance(0.4)]
    return [*_outward_parts(batches), *_savings(), *_HASTE, *knobs]


def _outward_parts(batches):
    async def open_node(*args, real=daemon.open_node):
        opened = await real(*args)
        PROCESS.get().adopt(opened)
        return opened

    async def serve_grpc(*args, task_status):
        await PROCESS.get().take_calls(task_status=task_status)

    async def do_nothing(*args, task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()

    return [
        (daemon, "open_node", open_node),
        (daemon, "kv_methods", lambda cache: []),
        (daemon.grpc, "serve", serve_grpc),
        (daemon, "reload_on_signal", do_nothing),
        (daemon, "feed_watchdog", do_nothing),
        (daemon, "notify_ready", lambda: PROCESS.get().machine.notice_ready()),
        # Each connection stands for a process of its own.
        (callers, "_identify", lambda accepted: object()),
        (gc, "freeze", lambda: None),
        (plugins, "load_plugin", _find_plugin),
        (credentials, "load", lambda files: _NO_CREDENTIALS),
        (own_keys, "throwaway", lambda: _NO_CREDENTIALS),
        (own_keys, "warn_if_out_of_date", lambda *args: None),
        (credentials, "watch", do_nothing),
        (node, "open_bucket", lambda url: PROCESS.get().machine.world.bucket),
        (node, "TierManager", partial(manager.TierManager, wall_ns=wall_ns, batches=batches)),
    ]


def _savings():
    """Smaller tables and fewer idle turns, which change no decision."""
    return [
        (node, "Limits", partial(Limits, gpu_blocks=16)),
        (table, "_HEARTBEAT_SECONDS", 30),
        (records, "BUCKETS", _DIRECTORY_BUCKETS),
        (records, "bucket_of", lambda record: record[0] % _DIRECTORY_BUCKETS),
        (publisher, "BUCKETS", _DIRECTORY_BUCKETS),
        (followers, "Poll", partial(directory.Poll, buckets=range(_DIRECTORY_BUCKETS))),
        (status, "version", _version),
        (ram, "available_memory", lambda: 1 << 30),
    ]


def _find_plugin(group, name):
    if name == "files":
        turn_seconds = PROCESS.get().machine.world.pick(-1, 0.01)
        return partial(BlockFiles, threads=partial(ThreadEngine, turn_seconds=turn_seconds))
    if name != PLUGIN_NAME:
        return _load_plugin(group, name)
    if group == plugins.INDEX:
        return lambda settings: PROCESS.get().machine.index
    return partial(PeerTransport, make_engine=SimulatedEngine)
