"""Each test breaks the daemon in one place. Ordinary seeds must then fail, in the way expected."""

import math

import pytest
import trio

from kvcached.backends.ssd.held import HeldFolder
from kvcached.cluster.peers import Peer
from kvcached.core.garbage import Garbage
from kvcached.core.marks import ClearMarks
from kvcached.services.api.local.ingest import Ingest
from kvcached.services.api.local.session import Session
from kvcached.services.reader import Reader
from kvcached.services.runtime.locks import SessionLocks
from kvcached.services.tiers.disk import tier
from kvcached.services.tiers.disk.marks_file import MarksFile
from kvcached.services.tiers.objects import fetcher
from kvcached.services.tiers.peers import receiver
from kvcached.services.tiers.peers.fetcher import Fetcher
from kvcached.services.tiers.pool.lodging import Lodging
from kvcached.services.warm import recovery
from tests.simulation import __main__ as command
from tests.simulation.run import simulate
from tests.simulation.world import Broken

_MAX_SEEDS = 400


def _trust_what_came(real, checksums, wanted):
    return None not in checksums


async def _trust(real, leases):
    return [True] * len(leases)


async def _trust_warm_blocks(real, memory, blocks):
    return blocks


def _trust_the_object(real, place, checksum):
    return True


def _do_nothing(real, *args):
    pass


def _skip_salts(real, self, selector, mark_ns):
    real(self, selector, mark_ns)
    self._fields.clear()


def _sync_only_the_folder(real, self, names):
    real(self, ())


def _read_with_no_deadline(real, self, addresses, *, deadline, **options):
    return real(self, addresses, deadline=math.inf, **options)


async def _wait_for_room(real, self, session, request):
    await self._cache._tiers.evictor.make_room(request.sizes[0])
    return await real(self, session, request)


async def _never_return(real, self, *args):
    await trio.sleep_forever()


async def _linger(real, self, *args):
    await real(self, *args)
    await trio.sleep_forever()


async def _forget_the_slots(real, self, tokens, slots, takers):
    await real(self, tokens, [], takers)


def _back_off_for_good(real, self, now):
    return self._backed_off_until > 0


_BUGS = {
    "SSD reads are not verified": (tier, "_are_intact", _trust_what_came, Broken.WRONG_BYTES),
    "blocks from peers are not verified": (receiver, "verify", _trust, Broken.WRONG_BYTES),
    "objects are not verified": (fetcher, "_is_intact", _trust_the_object, Broken.WRONG_BYTES),
    "warm RAM is not verified": (recovery, "_keep_intact", _trust_warm_blocks, Broken.WRONG_BYTES),
    "pins end with the socket": (SessionLocks, "is_held", _do_nothing, Broken.WRONG_BYTES),
    "a restart forgets clears": (MarksFile, "load_into", _do_nothing, Broken.CAME_BACK),
    "a salt is not cleared": (ClearMarks, "add", _skip_salts, Broken.CAME_BACK),
    "flush syncs no file": (HeldFolder, "sync", _sync_only_the_folder, Broken.LOST),
    "reads ignore their deadline": (Reader, "pin", _read_with_no_deadline, Broken.LATE),
    "puts wait for eviction": (Ingest, "_reserve", _wait_for_room, Broken.LATE),
    "a dead client keeps its pins": (Session, "release_all", _do_nothing, Broken.LEAK),
    "a broken fetch keeps its slot": (receiver.Receiver, "abort", _do_nothing, Broken.LEAK),
    "a fetch's task never ends": (Fetcher, "_bring", _linger, Broken.LEAK),
    "an offer keeps its blocks pinned": (Lodging, "_lodge", _forget_the_slots, Broken.LEAK),
    "evicted files stay": (Garbage, "add", _do_nothing, Broken.LEAK),
    "a peer is never forgiven": (Peer, "is_backed_off", _back_off_for_good, Broken.UNHEALED),
    "flush never ends": (Ingest, "_flush", _never_return, Broken.HANG),
}


def _plant(monkeypatch, bug):
    owner, name, broken, kind = _BUGS[bug]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: broken(real, *args, **options))
    return kind


@pytest.mark.timeout(900)  # Which seed finds a bug changes with any change to the daemon.
@pytest.mark.parametrize("bug", _BUGS)
def test_the_simulation_finds_that(bug, monkeypatch):
    kind = _plant(monkeypatch, bug)
    results = map(simulate, range(_MAX_SEEDS))
    found = next((r for r in results if r.violation and r.violation.kind is kind), None)
    assert found
    print(f"seed {found.seed}: {found.violation}")
    assert simulate(found.seed).trace_digest == found.trace_digest


def test_a_soak_fails_and_says_how_to_replay(monkeypatch, capsys):
    _plant(monkeypatch, "reads ignore their deadline")
    assert command.soak(range(25), jobs=1)
    assert "make soak REPLAY=" in capsys.readouterr().out
