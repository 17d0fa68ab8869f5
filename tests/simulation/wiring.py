"""What a simulated node is made with in place of its outward parts, and its steps' sizes."""

import functools
from functools import partial

from kvcached import plugins
from kvcached.backends.ssd import BlockFiles
from kvcached.backends.ssd.threads import ThreadEngine
from kvcached.config.schema import SecurityConfig
from kvcached.services.node import Surroundings
from kvcached.transports.peer import PeerTransport
from kvcached.transports.pki import CA_LIFETIME, Authority
from kvcached.tuning import Tuning
from tests.simulation.network import SimulatedEngine

PLUGIN_NAME = "simulated"

_load_plugin = functools.cache(plugins.load_plugin)

# With a few small blocks, only small steps end in the middle of anything.
_SMALL_STEPS = {
    "read_blocks": 2,
    "delete_blocks": 2,
    "trim_blocks": 2,
    "flush_blocks": 4,
    "sweep_blocks": 2,
    "listed_blocks": 4,
    "listed_before_serving": 0,
    "piece_bytes": 8192,
    "window_blocks": 3,
    "peer_speed_up": 1e-6,
    "logged_changes": 4,
    "changes_per_update": 3,
}
# A seed's work lasts a few seconds, in which blocks must reach the object store and other nodes.
# Its idle minutes need no heartbeat.
_PERIODS = {"settle_seconds": 0.05, "survey_seconds": 0.5, "heartbeat_seconds": 30}


def draw_tuning(world):
    return Tuning(**_PERIODS, **{name: n for name, n in _SMALL_STEPS.items() if world.chance(0.4)})


def surroundings(machine):
    world = machine.world
    return Surroundings(partial(_find_plugin, machine), lambda url: world.bucket, world.tuning)


def with_mtls(root):
    """Every node has the same certificate, which the simulated network never looks at."""
    files = {"ca_file": root / "ca", "cert_file": root / "cert", "key_file": root / "key"}
    for path, pem in zip(files.values(), _certificates(), strict=True):
        path.write_bytes(pem)
    return SecurityConfig(require_mtls=True, **files)


@functools.cache
def _certificates():
    authority = Authority("simulated")
    return authority.certificate, *authority.issue(CA_LIFETIME)


def _find_plugin(machine, group, name):
    if name == "files":
        turn_seconds = machine.world.pick(-1, 0.01)
        return partial(BlockFiles, threads=partial(ThreadEngine, turn_seconds=turn_seconds))
    if name != PLUGIN_NAME:
        return _load_plugin(group, name)
    if group == plugins.INDEX:
        return lambda settings: machine.index
    return partial(PeerTransport, make_engine=SimulatedEngine)
