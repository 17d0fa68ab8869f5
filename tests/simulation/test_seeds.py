import os
import subprocess
import sys
from inspect import ismodule
from pathlib import Path

from kvcached.libc import libc
from tests.simulation import system
from tests.simulation.faults import FAULTS
from tests.simulation.process import COUNTERS
from tests.simulation.run import simulate
from tests.simulation.world import World

_SEEDS = 60
_MAX_SEEDS = 400
_PATHS = (
    *COUNTERS,
    "pinned hit",
    "unpinned hit",
    "unpinned read overtaken",
    "pinned read after a crash",
    "miss",
    "read out of time",
    "put in pieces",
    "put with too little room",
    "flush done",
    "flush failed",
    "clear done",
    "clear failed",
    "peer cleared",
    "retained",
    "retain refused",
    "released",
    "saved as objects",
    "guest hosted",
    "guest adopted",
    "drained to a peer",
    "drained to objects",
    "retention passed on",
    "tenant at its limit",
    "start refused",
    "start without a drive",
    "served while listing",
    "read checked against a clear",
    "saved block checked after a restart",
    "saved block read at the end",
    "warm block checked after a restart",
)


def test_the_promise_holds_while_every_fault_strikes_and_every_path_is_taken():
    unseen = {*(f"fault: {fault}" for fault in FAULTS), *(f"path: {path}" for path in _PATHS)}
    known = set(unseen)
    # Any change to the daemon changes what each seed does, so the rarest events get more seeds.
    for seed in range(_MAX_SEEDS):
        result = simulate(seed)
        assert not result.violation, f"{result.violation}\nreplay it: make soak REPLAY={seed}"
        assert set(result.tally) <= known
        unseen -= set(result.tally)
        if seed >= _SEEDS and not unseen:
            break
    assert not unseen


def test_a_seed_replays_exactly_in_any_process():
    seeds = range(4)
    digests = [simulate(seed).trace_digest for seed in reversed(seeds)][::-1]
    assert len(set(digests)) == len(seeds)
    script = (
        "from tests.simulation.run import simulate\n"
        f"for seed in {seeds}: print(simulate(seed).trace_digest)"
    )
    for hash_seed in ("1", "2"):
        assert _python("-c", script, PYTHONHASHSEED=hash_seed).split() == digests
    replay = _python("-m", "tests.simulation", "--replay", "3")
    assert replay.endswith(f"seed 3: passed\ntrace {digests[3]}\n")


def test_nothing_of_the_daemons_own_is_replaced():
    owners = [owner for owner, _, _ in system.replacements(World(0)) if owner is not libc]
    modules = [owner.__name__ if ismodule(owner) else owner.__module__ for owner in owners]
    assert modules
    assert not [name for name in modules if name.startswith("kvcached")]


def _python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
